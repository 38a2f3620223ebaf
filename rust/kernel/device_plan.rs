//! Lays out the terms of `prefix` as the tables that the CUDA kernels read.
//!
//! A side's mass in a term lies on *entries*: the bulk and the singled-out atoms of its following row,
//! and its branches. They are listed class by class, with rows counted from the side's first.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chunk::check_groups;
use super::classes::{BULK, Classes, REALISED};
use super::first_atoms::Layout;
use crate::align::Group;
use crate::atoms::{Atoms, REST};
use crate::error::{Result, ensure};
use crate::walk::{Position, Term, visit};

/// The source of an entry is a token's id, this, or this less one and less an atom's place.
const BULK_SOURCE: i32 = -1;
/// The numbers that begin a term's share of the scratch memory: nine, and two for each slice.
const SCALARS: usize = 9 + 2 * 16;

pub struct Planner {
    atoms: Arc<Atoms>,
    layout: Layout,
}

/// Where a term's lists lie. Pairs are (student, teacher).
#[derive(Clone, Copy, Default)]
struct Lists {
    classes: usize,
    /// How many of them the teacher has no entry for.
    floored: usize,
    /// Whether the first is the bulk, to be compared atom by atom.
    compares_bulk: bool,
    places: usize,
    place_count: usize,
    bounds: [usize; 2],
    entries: [usize; 2],
    entry_count: [usize; 2],
}

/// The lists of a batch's terms. `gold/loss/cuda/terms.py` names the columns.
pub struct DevicePlan<'a> {
    planner: &'a Planner,
    /// Those of the singled-out atoms.
    pub places: Vec<i32>,
    /// Where each class starts among its term's entries, and where the last ends.
    pub bounds: Vec<i32>,
    /// `[row, source, class]`.
    pub entries: Vec<[i32; 3]>,
    classes: Classes,
    /// Each class's number once those with no token of the student's are dropped.
    numbers: Vec<i32>,
    /// Most terms are of a few kinds, which share their lists.
    kinds: FxHashMap<Vec<[u32; 3]>, usize>,
    shared: Vec<(Lists, FxHashMap<u32, i32>)>,
    kind: Vec<[u32; 3]>,
}

pub struct PlannedChunk {
    pub terms: Vec<[i32; 21]>,
    /// For each student row: the term in which it follows or -1, and the range of terms that read it.
    pub rows: Vec<[i32; 3]>,
    /// Where each group's terms start, and where the last end.
    pub group_bounds: Vec<i32>,
    pub scratch: usize,
}

impl Planner {
    pub fn new(atoms: Arc<Atoms>) -> Self {
        Self { layout: Layout::new(&atoms), atoms }
    }

    /// Each atom's place in the order that both sides share.
    pub fn places(&self) -> &[u32] {
        &self.layout.positions
    }

    pub fn start(&self) -> DevicePlan<'_> {
        DevicePlan {
            planner: self,
            places: Vec::new(),
            bounds: Vec::new(),
            entries: Vec::new(),
            classes: Classes::default(),
            numbers: Vec::new(),
            kinds: FxHashMap::default(),
            shared: Vec::new(),
            kind: Vec::new(),
        }
    }
}

/// The first and the last row that a side reads.
fn rows(position: &Position) -> (usize, usize) {
    let own = position.following.or(position.shifted.map(|(row, _)| row as usize));
    let last = own.or(position.branches.last().map(|branch| branch.row as usize)).unwrap_or(0);
    (position.branches.first().map_or(last, |branch| branch.row as usize), last)
}

/// Writes what decides a term's lists, apart from its realised atoms.
fn describe(term: &Term, kind: &mut Vec<[u32; 3]>) {
    kind.clear();
    for side in &term.sides {
        let (first, last) = rows(side);
        let opening =
            side.shifted.map_or(side.following.is_some().into(), |(_, shift)| 2 + shift as u32);
        kind.push([side.branches.len() as u32, (last - first) as u32, opening]);
        kind.extend(side.branches.iter().map(|of| [of.row - first as u32, of.id, of.atom]));
    }
}

impl DevicePlan<'_> {
    pub fn add(
        &mut self,
        ids: [&[i64]; 2],
        groups: &[Group],
        continues: &[bool],
    ) -> Result<PlannedChunk> {
        let atoms = &*self.planner.atoms;
        check_groups(ids, atoms.widths(), groups, continues)?;
        let mut chunk = PlannedChunk {
            terms: Vec::with_capacity(groups.len() * 9 / 8),
            rows: vec![[-1, 0, 0]; ids[0].len()],
            group_bounds: Vec::with_capacity(groups.len() + 1),
            scratch: 0,
        };
        visit(atoms, ids, groups, continues, |term| {
            let (lists, realised) = self.lists_of(term);
            chunk.push(term, &lists, realised);
        });
        chunk.group_bounds.resize(groups.len() + 1, chunk.terms.len() as i32);
        let largest = chunk.scratch.max(3 * self.entries.len());
        ensure!(largest <= i32::MAX as usize, "a chunk has too many branches: lower chunk_size");
        Ok(chunk)
    }

    /// With the number of the realised class, if anything reads it.
    fn lists_of(&mut self, term: &Term) -> (Lists, i32) {
        let (atoms, realised) = (&*self.planner.atoms, term.sides.each_ref().map(|side| side.atom));
        // Between tokens every atom is a class of its own, singled out or not.
        let is_plain = !term.goes_on && term.sides.iter().all(|side| side.following.is_some());
        let is_shifted = term.sides.iter().any(|side| side.shifted.is_some());
        if realised[0] == realised[1] && realised[0] != REST && (is_plain || is_shifted) {
            describe(term, &mut self.kind);
            let index = self.kinds.get(&self.kind).copied();
            let index = index.unwrap_or_else(|| self.share(&term.expanded(atoms), is_shifted));
            let (lists, numbers) = &self.shared[index];
            if let Some(&number) = if is_plain { Some(&0) } else { numbers.get(&realised[0]) } {
                return (*lists, number);
            }
        }
        let whole = is_shifted.then(|| term.expanded(atoms));
        (self.list(whole.as_ref().unwrap_or(term), &realised), self.numbers[REALISED as usize])
    }

    /// Lists a term of a new kind. With `by_atom`, it keeps the class of each atom that has its own.
    fn share(&mut self, term: &Term, by_atom: bool) -> usize {
        let (lists, mut numbers) = (self.list(term, &[]), FxHashMap::default());
        for (side, classes) in term.sides.iter().zip(&self.classes.of_entries).filter(|_| by_atom) {
            for (branch, &class) in side.branches.iter().rev().zip(classes.iter().rev()) {
                let number = self.numbers[class as usize];
                numbers.extend((class > REALISED && number >= 0).then_some((branch.atom, number)));
            }
        }
        self.kinds.insert(self.kind.clone(), self.shared.len());
        self.shared.push((lists, numbers));
        self.shared.len() - 1
    }

    fn list(&mut self, term: &Term, realised: &[u32]) -> Lists {
        let Self {
            planner: Planner { layout, .. }, classes, numbers, places, bounds, entries, ..
        } = self;
        classes.assign(layout, term, realised);
        numbers.clear();
        numbers.resize(classes.count, 0);
        classes.empty[0].iter().for_each(|&class| numbers[class] = -1);
        let mut lists = Lists {
            floored: classes.student_only.len(),
            compares_bulk: numbers[BULK as usize] == 0,
            places: places.len(),
            ..Lists::default()
        };
        for number in numbers.iter_mut().filter(|number| **number == 0) {
            *number = lists.classes as i32;
            lists.classes += 1;
        }
        if term.sides.iter().any(|side| side.following.is_some()) {
            places.extend(classes.atoms.iter().map(|&atom| layout.positions[atom as usize] as i32));
            lists.place_count = classes.atoms.len();
        }

        for (side, position) in term.sides.iter().enumerate() {
            let ((first, last), of_entries) = (rows(position), &classes.of_entries[side]);
            let (of_row, of_branches) =
                of_entries.split_at(of_entries.len() - position.branches.len());
            let each_entry = |see: &mut dyn FnMut([i32; 3])| {
                let mut offer = |row: usize, source, class: u32| {
                    if numbers[class as usize] >= 0 {
                        see([(row - first) as i32, source, numbers[class as usize]]);
                    }
                };
                if let Some((&of_bulk, of_atoms)) = of_row.split_first() {
                    if classes.atoms.len() < layout.positions.len() {
                        offer(last, BULK_SOURCE, of_bulk);
                    }
                    for (&atom, &class) in classes.atoms.iter().zip(of_atoms) {
                        if layout.begins_token(side, atom) {
                            offer(
                                last,
                                BULK_SOURCE - 1 - layout.positions[atom as usize] as i32,
                                class,
                            );
                        }
                    }
                }
                for (branch, &class) in position.branches.iter().zip(of_branches) {
                    offer(branch.row as usize, branch.id as i32, class);
                }
            };
            // A counting sort, in which each class's end is walked back to its start.
            (lists.bounds[side], lists.entries[side]) = (bounds.len(), entries.len());
            bounds.resize(bounds.len() + lists.classes + 1, 0);
            let ends = &mut bounds[lists.bounds[side]..];
            each_entry(&mut |[_, _, class]| ends[class as usize] += 1);
            (0..lists.classes).for_each(|class| ends[class + 1] += ends[class]);
            lists.entry_count[side] = ends[lists.classes] as usize;
            entries.resize(entries.len() + lists.entry_count[side], [0; 3]);
            each_entry(&mut |entry| {
                ends[entry[2] as usize] -= 1;
                entries[lists.entries[side] + ends[entry[2] as usize] as usize] = entry;
            });
        }
        lists
    }
}

impl PlannedChunk {
    fn push(&mut self, term: &Term, lists: &Lists, realised: i32) {
        let (index, spans) = (self.terms.len() as i32, term.sides.each_ref().map(rows));
        self.group_bounds.resize(term.group + 1, index);
        for [_, first, end] in &mut self.rows[spans[0].0..=spans[0].1] {
            (*first, *end) = (if *end == 0 { index } else { *first }, index + 1);
        }
        let following =
            term.sides.each_ref().map(|side| side.following.map_or(-1, |row| row as i32));
        if let Some(row) = term.sides[0].following {
            self.rows[row][0] = index;
        }
        self.terms.push([
            term.group as i32,
            term.depth as i32,
            self.scratch as i32,
            realised,
            lists.classes as i32,
            lists.floored as i32,
            lists.compares_bulk.into(),
            lists.places as i32,
            lists.place_count as i32,
            following[0],
            following[1],
            spans[0].0 as i32,
            spans[1].0 as i32,
            spans[0].1 as i32,
            spans[1].1 as i32,
            lists.bounds[0] as i32,
            lists.bounds[1] as i32,
            lists.entries[0] as i32,
            lists.entries[1] as i32,
            lists.entry_count[0] as i32,
            lists.entry_count[1] as i32,
        ]);
        // Each side's classes and entries, and the slopes in the student's entries.
        self.scratch +=
            SCALARS + 2 * lists.classes + 2 * lists.entry_count[0] + lists.entry_count[1];
    }
}
