//! Lays out the terms of `prefix` as the tables that the CUDA kernels read.
//!
//! A side's mass in a term lies on *entries*: the bulk and the singled-out atoms of its following row,
//! and its branches. They are listed class by class, with rows counted from the side's first.

use std::iter::zip;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chunk::check_groups;
use super::classes::{BULK, Classes};
use super::first_atoms::Layout;
use crate::align::Group;
use crate::atoms::{Atoms, REST, Shift};
use crate::error::{Result, ensure};
use crate::walk::{Branch, Position, Term, visit};

/// The source of an entry is a token's id, this, or this less one and less an atom's place.
const BULK_SOURCE: i32 = -1;
/// The numbers that begin a term's share of the scratch memory: nine, and two for each slice.
const SCALARS: usize = 9 + 2 * 16;
const NO_ATOM: u32 = u32::MAX;

pub struct Planner {
    atoms: Arc<Atoms>,
    layout: Layout,
}

/// Where a term's lists lie.
#[derive(Clone, Copy, Default)]
struct Lists {
    classes: usize,
    /// How many of them the teacher has no entry for.
    floored: usize,
    /// Whether the first is the bulk, to be compared atom by atom.
    compares_bulk: bool,
    class_atoms: usize,
    places: usize,
    place_count: usize,
    /// Student first.
    sides: [SideLists; 2],
}

#[derive(Clone, Copy, Default)]
struct SideLists {
    bounds: usize,
    entries: usize,
    entry_count: usize,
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
    kinds: FxHashMap<Vec<u32>, Lists>,
    kind: Vec<u32>,
    /// The commonest kind, which is spared the search: see [`is_plain`].
    plain: Option<Lists>,
    /// A shifted side lists a whole vocabulary, so kinds that class it alike share that list too.
    shifted: [FxHashMap<Vec<u32>, SideLists>; 2],
    /// The atom of each class in each kind, by which a term finds its realised class.
    class_atoms: Vec<u32>,
    /// The term that is being listed, with all its branches.
    expanded: Term,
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
            kind: Vec::new(),
            plain: None,
            shifted: Default::default(),
            class_atoms: Vec::new(),
            expanded: Term::default(),
        }
    }
}

/// The first and the last row that a side reads.
fn rows(position: &Position) -> (usize, usize) {
    let siblings = position.siblings.map(|siblings| siblings.row as usize);
    let own = position.following.or(position.shifted.map(|(row, _)| row as usize));
    let listed = |branch: Option<&Branch>| branch.map(|branch| branch.row as usize);
    let last = own.or(siblings).or(listed(position.branches.last())).unwrap_or(0);
    (listed(position.branches.first()).or(siblings).unwrap_or(last), last)
}

/// Adds to `kind` what decides a side's entries.
#[inline(always)]
fn describe(side: &Position, kind: &mut Vec<u32>) {
    let code = |shift: Option<Shift>| shift.map_or(1, |shift| 2 + shift as u32);
    let (first, last) = rows(side);
    let opening =
        side.shifted.map_or(side.following.is_some().into(), |(_, shift)| code(Some(shift)));
    let siblings = side.siblings.map_or(0, |siblings| code(siblings.shift));
    kind.extend([side.branches.len() as u32, (last - first) as u32, opening, siblings]);
    if let Some(siblings) = side.siblings {
        kind.extend([siblings.row - first as u32, siblings.id]);
    }
    for branch in &side.branches {
        kind.extend([branch.row - first as u32, branch.id, branch.atom]);
    }
}

/// Whether a term only compares two following rows, atom by atom.
fn is_plain(term: &Term) -> bool {
    let [student, teacher] = &term.sides;
    let is_one_row = |side: &Position| {
        side.following.is_some() && side.branches.is_empty() && side.siblings.is_none()
    };
    is_one_row(student)
        && is_one_row(teacher)
        && !term.goes_on
        && student.atom == teacher.atom
        && student.atom != REST
}

/// Whether a term has the same classes if it is not told which atom is realised.
fn has_own_class(term: &Term, atoms: &Atoms) -> bool {
    let [student, teacher] = &term.sides;
    let has_branch = |side: usize| {
        term.sides[side].has_branch(student.atom, &atoms.tables[side], &atoms.lengths)
    };
    if student.atom != teacher.atom || student.atom == REST {
        return false;
    }
    match (student.following, teacher.following) {
        // Between tokens the bulk is compared atom by atom, but a later term cannot read one of those.
        (Some(_), Some(_)) => !term.goes_on || has_branch(0) || has_branch(1),
        (Some(_), None) => has_branch(1),
        (None, Some(_)) => has_branch(0),
        (None, None) => has_branch(0) && has_branch(1),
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
            if !is_plain(term) {
                let (lists, realised) = self.lists_of(term);
                chunk.push(term, &lists, realised);
            } else if let Some(lists) = &self.plain {
                chunk.push(term, lists, 0);
            } else {
                let (lists, _) = self.lists_of(term);
                chunk.push(term, self.plain.insert(lists), 0);
            }
        });
        chunk.group_bounds.resize(groups.len() + 1, chunk.terms.len() as i32);
        let largest = chunk.scratch.max(3 * self.entries.len());
        ensure!(largest <= i32::MAX as usize, "a chunk has too many branches: lower chunk_size");
        Ok(chunk)
    }

    /// With the number of the realised class, if anything reads it.
    #[inline(always)]
    fn lists_of(&mut self, term: &Term) -> (Lists, i32) {
        let (atoms, both) = (&*self.planner.atoms, term.sides.each_ref().map(|side| side.atom));
        let realised = if has_own_class(term, atoms) { &[][..] } else { &both };
        self.kind.clear();
        term.sides.iter().for_each(|side| describe(side, &mut self.kind));
        self.kind.extend(realised);
        let lists = self.kinds.get(&self.kind).copied().unwrap_or_else(|| {
            let lists = self.list(term, realised);
            self.kinds.insert(self.kind.clone(), lists);
            lists
        });
        if !term.goes_on {
            return (lists, 0);
        }
        let class_atoms = &self.class_atoms[lists.class_atoms..][..lists.classes];
        let number = class_atoms.iter().position(|&atom| atom == both[0]);
        (lists, number.map_or(-1, |number| number as i32))
    }

    #[cold]
    fn list(&mut self, term: &Term, realised: &[u32]) -> Lists {
        let Self { classes, numbers, places, class_atoms, expanded, .. } = self;
        let Planner { atoms, layout } = self.planner;
        term.expand(atoms, expanded);
        classes.assign(layout, expanded, realised);
        numbers.clear();
        numbers.resize(classes.count, 0);
        classes.empty[0].iter().for_each(|&class| numbers[class] = -1);
        let mut lists = Lists {
            floored: classes.student_only.len(),
            compares_bulk: numbers[BULK as usize] == 0,
            class_atoms: class_atoms.len(),
            places: places.len(),
            ..Lists::default()
        };
        // The bulk and what is left over come before the realised class.
        let of_first = [NO_ATOM, NO_ATOM, realised.first().copied().unwrap_or(NO_ATOM)];
        for (number, &atom) in numbers.iter_mut().zip(of_first.iter().chain(&classes.sole_atoms)) {
            if *number == 0 {
                *number = lists.classes as i32;
                lists.classes += 1;
                class_atoms.push(atom);
            }
        }
        if term.sides.iter().any(|side| side.following.is_some()) {
            places.extend(classes.atoms.iter().map(|&atom| layout.positions[atom as usize] as i32));
            lists.place_count = classes.atoms.len();
        }

        for (side, position) in term.sides.iter().enumerate() {
            lists.sides[side] = match position.shifted {
                Some(_) => self.share_shifted_side(side, position, realised),
                None => self.list_side(side),
            };
        }
        lists
    }

    fn share_shifted_side(
        &mut self,
        side: usize,
        position: &Position,
        realised: &[u32],
    ) -> SideLists {
        // Its branches, and then all that gives an atom its number.
        let mut key = vec![realised.len() as u32];
        describe(position, &mut key);
        key.extend(realised.iter().chain(&self.classes.sole_atoms));
        key.extend(self.numbers.iter().map(|&number| number as u32));
        self.shifted[side].get(&key).copied().unwrap_or_else(|| {
            let lists = self.list_side(side);
            self.shifted[side].insert(key, lists);
            lists
        })
    }

    fn list_side(&mut self, side: usize) -> SideLists {
        let Self { classes, numbers, bounds, entries, .. } = self;
        let (layout, position) = (&self.planner.layout, &self.expanded.sides[side]);
        let ((first, last), of_entries) = (rows(position), &classes.of_entries[side]);
        let (of_row, of_branches) = of_entries.split_at(of_entries.len() - position.branches.len());
        let entry = |row: usize, source, &class: &u32| {
            [(row - first) as i32, source, numbers[class as usize]]
        };
        let has_bulk = classes.atoms.len() < layout.positions.len();
        let bulk = of_row.first().filter(|_| has_bulk).map(|class| entry(last, BULK_SOURCE, class));
        let singled_out = zip(&classes.atoms, of_row.iter().skip(1))
            .filter(|&(&atom, _)| layout.begins_token(side, atom))
            .map(|(&atom, class)| {
                entry(last, BULK_SOURCE - 1 - layout.positions[atom as usize] as i32, class)
            });
        let branches = zip(&position.branches, of_branches)
            .map(|(branch, class)| entry(branch.row as usize, branch.id as i32, class));
        let all = bulk.into_iter().chain(singled_out).chain(branches);
        let kept = all.filter(|&[_, _, class]| class >= 0);

        // A counting sort, in which each class's end is walked back to its start.
        let (count, starts) =
            (classes.count - classes.empty[0].len(), (bounds.len(), entries.len()));
        bounds.resize(starts.0 + count + 1, 0);
        let ends = &mut bounds[starts.0..];
        kept.clone().for_each(|[_, _, class]| ends[class as usize] += 1);
        (0..count).for_each(|class| ends[class + 1] += ends[class]);
        entries.resize(starts.1 + ends[count] as usize, [0; 3]);
        let sorted = &mut entries[starts.1..];
        kept.for_each(|entry| {
            ends[entry[2] as usize] -= 1;
            sorted[ends[entry[2] as usize] as usize] = entry;
        });
        SideLists { bounds: starts.0, entries: starts.1, entry_count: sorted.len() }
    }
}

impl PlannedChunk {
    #[inline(always)]
    fn push(&mut self, term: &Term, lists: &Lists, realised: i32) {
        let index = self.terms.len() as i32;
        let spans = [rows(&term.sides[0]), rows(&term.sides[1])];
        self.group_bounds.resize(term.group + 1, index);
        for [_, first, end] in &mut self.rows[spans[0].0..=spans[0].1] {
            (*first, *end) = (if *end == 0 { index } else { *first }, index + 1);
        }
        let following =
            term.sides.each_ref().map(|side| side.following.map_or(-1, |row| row as i32));
        if let Some(row) = term.sides[0].following {
            self.rows[row][0] = index;
        }
        let [student, teacher] = lists.sides;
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
            student.bounds as i32,
            teacher.bounds as i32,
            student.entries as i32,
            teacher.entries as i32,
            student.entry_count as i32,
            teacher.entry_count as i32,
        ]);
        // Each side's classes and entries, and the slopes in the student's entries.
        self.scratch += SCALARS + 2 * lists.classes + 2 * student.entry_count + teacher.entry_count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vocabulary::Vocabulary;

    /// The columns of a term that hold its realised class, and where each side's entries start.
    const REALISED: usize = 3;
    const ENTRIES: [usize; 2] = [17, 18];

    fn planner(student: &[&str], teacher: &[&str], whole_indents: [bool; 2]) -> Planner {
        let widths = [student.len() + 2, teacher.len() + 2];
        let vocabularies = [&Vocabulary::of(student), &Vocabulary::of(teacher)];
        Planner::new(Arc::new(Atoms::new(vocabularies, widths, whole_indents)))
    }

    #[test]
    fn terms_inside_a_token_share_their_lists_but_not_their_realised_class() {
        let planner = planner(&["1", "2", "3", "123", "132"], &["1", "2", "3"], [false; 2]);
        let (mut plan, groups) = (planner.start(), [[0, 1, 0, 3], [1, 2, 3, 6], [2, 3, 6, 9]]);
        let ids: [&[i64]; 2] = [&[5, 6, 5], &[2, 3, 4, 2, 4, 3, 2, 3, 4]];
        let terms = plan.add(ids, &groups, &[false; 3]).unwrap().terms;
        assert_eq!(terms[1][ENTRIES[0]], terms[5][ENTRIES[0]]);
        for (term, id) in [(terms[1], 5), (terms[3], 6)] {
            let entries = &plan.entries[term[ENTRIES[0]] as usize..];
            assert_eq!(entries.iter().find(|entry| entry[1] == id).unwrap()[2], term[REALISED]);
        }
    }

    #[test]
    fn indents_of_two_lengths_share_the_list_of_the_shifted_side() {
        let shared = ["x", " x", "y", " y", " ", "  ", "   ", "    "];
        let student = [&shared[..], &["  y", "   x"]].concat();
        let planner = planner(&student, &shared, [false, true]);
        let ids: [&[i64]; 2] = [&[7, 3, 8, 3], &[8, 2, 9, 2]];
        let groups = [[0, 2, 0, 2], [2, 4, 2, 4]];
        let terms = planner.start().add(ids, &groups, &[false; 2]).unwrap().terms;
        assert_ne!(terms[1][ENTRIES[0]], terms[3][ENTRIES[0]]);
        assert_eq!(terms[1][ENTRIES[1]], terms[3][ENTRIES[1]]);
    }
}
