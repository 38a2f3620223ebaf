//! Atoms: the byte strings that are a token in both vocabularies, and which one any token goes on with.

use std::sync::OnceLock;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::merges::Merges;
use crate::parallel;
use crate::vocabulary::Vocabulary;

/// Every stop token.
pub const STOP: u32 = 0;
/// A special, padded or shadowed id, or a byte that no atom covers.
pub const OTHER: u32 = 1;
/// Not an atom, but the class of whatever cannot be known.
pub const REST: u32 = 2;

/// Longer byte strings are matched whole or by their start, which keeps the tables quick to build.
const LONGEST_SEARCH: usize = 32;

/// A place in a token, as an index into its [`Table`]. The place after its last byte has [`REST`].
pub type Cursor = u32;

/// One vocabulary. Each token is stored as a space that it may be lent, its bytes, and an end mark.
pub struct Table {
    bytes: Vec<u8>,
    /// The atom that begins at each place.
    atoms: Vec<u32>,
    tokens: Vec<Token>,
    beginnings: Beginnings,
    /// The same for each [`Shift`], once it has come up.
    shifted: [OnceLock<Beginnings>; 2],
    pub first_atoms: Vec<u32>,
}

/// Held together, since a walk's time goes to fetching them.
#[derive(Clone, Copy)]
struct Token {
    start: Cursor,
    end: Cursor,
    /// The atom that has the same bytes, or else [`REST`].
    whole_atom: u32,
    /// Whether another id begins with that atom.
    has_siblings: bool,
    is_text: bool,
    lends: bool,
}

/// How a row's tokens come to be under way before their first atom.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shift {
    /// Each begins with the last space of the indent before it.
    Lent,
    /// Each loses its leading space, which the other side does not write.
    Stripped,
}

/// An id that begins with some atom.
#[derive(Clone, Copy)]
pub struct Beginning {
    pub id: u32,
    /// `None` for an id that cannot stand there, and so lies in [`REST`].
    pub start: Option<Cursor>,
    pub atom: u32,
    /// The atom after that one, which spares a walk from fetching the token.
    pub next: u32,
}

/// Every id, to be found by the atom that it begins with.
#[derive(Default)]
pub struct Beginnings {
    bounds: Vec<u32>,
    /// In the order of their first atom, and then of their next.
    pub all: Vec<Beginning>,
}

impl Beginnings {
    fn new(table: &Table, lengths: &[usize], start: impl Fn(u32) -> Option<Cursor>) -> Self {
        let (mut all, mut bounds) = (Vec::new(), vec![0; lengths.len() + 1]);
        for id in 0..table.tokens.len() as u32 {
            let (start, end) = (start(id), table.end(id));
            let atom = table.atom_at(start);
            let next = start.map(|at| end.min(at + lengths[atom as usize] as Cursor));
            all.push(Beginning { id, start, atom, next: table.atom_at(next) });
            bounds[atom as usize + 1] += 1;
        }
        all.sort_by_key(|beginning| (beginning.atom, beginning.next));
        (0..lengths.len()).for_each(|atom| bounds[atom + 1] += bounds[atom]);
        Self { bounds, all }
    }

    pub fn of(&self, atom: u32) -> &[Beginning] {
        &self.all[self.bounds[atom as usize] as usize..self.bounds[atom as usize + 1] as usize]
    }

    /// The ids that begin with `atom` and go on with `next`.
    pub fn of_both(&self, atom: u32, next: u32) -> &[Beginning] {
        let of_atom = self.of(atom);
        let from_next = &of_atom[of_atom.partition_point(|of| of.next < next)..];
        &from_next[..from_next.iter().take_while(|of| of.next == next).count()]
    }
}

impl Table {
    pub fn start(&self, id: u32) -> Cursor {
        self.tokens[id as usize].start
    }

    pub fn end(&self, id: u32) -> Cursor {
        self.tokens[id as usize].end
    }

    /// The atom that has the same bytes as `id`.
    pub fn whole_atom(&self, id: u32) -> Option<u32> {
        Some(self.tokens[id as usize].whole_atom).filter(|&atom| atom != REST)
    }

    /// Whether another id begins with the [`Self::whole_atom`] of `id`.
    pub fn has_siblings(&self, id: u32) -> bool {
        self.tokens[id as usize].has_siblings
    }

    /// Whether `id` has bytes, and is the one that the encoder writes them with.
    pub fn is_text(&self, id: u32) -> bool {
        self.tokens[id as usize].is_text
    }

    /// Whether `id` ends with an indent whose last space the other side gives to the next word.
    pub fn lends(&self, id: u32) -> bool {
        self.tokens[id as usize].lends
    }

    pub fn atom(&self, at: Cursor) -> u32 {
        self.atoms[at as usize]
    }

    pub fn atom_at(&self, at: Option<Cursor>) -> u32 {
        at.map_or(REST, |at| self.atom(at))
    }

    /// The bytes of `id` from `at` on.
    pub fn rest(&self, id: u32, at: Cursor) -> &[u8] {
        &self.bytes[at as usize..self.end(id) as usize]
    }

    pub fn spelling(&self, id: u32) -> &[u8] {
        self.rest(id, self.start(id))
    }

    /// Where `id` begins under `shift`, if it is text or the realised token.
    pub fn shifted_start(&self, id: u32, shift: Shift) -> Cursor {
        match shift {
            Shift::Lent => self.start(id) - 1,
            Shift::Stripped => self.start(id) + Cursor::from(self.spelling(id).starts_with(b" ")),
        }
    }

    pub fn beginnings(&self, shift: Option<Shift>, lengths: &[usize]) -> &Beginnings {
        let Some(shift) = shift else { return &self.beginnings };
        self.shifted[shift as usize].get_or_init(|| self.shift_all(shift, None, lengths))
    }

    /// The aligner has counted the space of the `realised` token, whatever kind of token it is.
    pub fn shift_all(&self, shift: Shift, realised: Option<u32>, lengths: &[usize]) -> Beginnings {
        let start = |id| match self.is_text(id) || Some(id) == realised {
            true => self.shifted_start(id, shift),
            false => self.start(id),
        };
        let (ids, atom) = (0..self.tokens.len() as u32, |id| self.atom(start(id)));
        // What no token joins to the extra space is written after a lone one.
        let joined = FxHashSet::from_iter(ids.filter(|&id| start(id) > self.start(id)).map(atom));
        let stands = |id| shift == Shift::Lent || !self.is_text(id) || joined.contains(&atom(id));
        Beginnings::new(self, lengths, |id| stands(id).then(|| start(id)))
    }
}

pub struct Atoms {
    /// The number of atoms, plus [`STOP`], [`OTHER`] and [`REST`].
    pub classes: usize,
    /// How many bytes each class spells.
    pub lengths: Vec<usize>,
    pub tables: [Table; 2],
}

impl Atoms {
    /// Student first. Each table covers exactly the ids of that side's head.
    ///
    /// `whole_indents` says of each side whether it keeps all of an indent out of the next word.
    pub fn new(
        vocabularies: [&Vocabulary; 2],
        widths: [usize; 2],
        whole_indents: [bool; 2],
    ) -> Self {
        // A model has never seen a shadowed token, so it spells nothing that a teacher could ask for.
        let texts = [0, 1].map(|side| {
            let (vocabulary, shadowed) = (vocabularies[side], vocabularies[side].shadowed());
            let is_text = |id| !vocabulary.is_stop(id) && shadowed.get(id as usize) == Some(&false);
            let text = |id| if is_text(id) { vocabulary.bytes(id) } else { &[] };
            Vec::from_iter((0..widths[side] as u32).map(text))
        });
        let spellings = |side: usize| texts[side].iter().copied().filter(|bytes| !bytes.is_empty());
        let merges = [0, 1].map(|side| Merges::new(spellings(side)));
        // Where indents differ, both sides must begin one at its first space, not with the newline.
        let cuts_indent = |bytes: &[u8]| {
            whole_indents[0] != whole_indents[1]
                && bytes.ends_with(b" ")
                && bytes.iter().any(|&byte| byte != b' ')
        };
        let (mut index, mut lengths) = (FxHashMap::default(), vec![1; REST as usize + 1]);
        for bytes in spellings(0).filter(|text| merges[1].has(text) && !cuts_indent(text)) {
            index.entry(bytes).or_insert_with(|| {
                lengths.push(bytes.len());
                lengths.len() as u32 - 1
            });
        }
        let build = |_: &mut (), side: usize| {
            let splitter = Splitter { index: &index, merges: [&merges[1 - side], &merges[side]] };
            let lends = whole_indents[side] && !whole_indents[1 - side];
            let mut table = table(vocabularies[side], &texts[side], &splitter, lends);
            table.beginnings = Beginnings::new(&table, &lengths, |id| Some(table.start(id)));
            for (token, &atom) in table.tokens.iter_mut().zip(&table.first_atoms) {
                if atom > REST && lengths[atom as usize] == (token.end - token.start) as usize {
                    token.whole_atom = atom;
                    token.has_siblings = table.beginnings.of(atom).len() > 1;
                }
            }
            table
        };
        let mut tables = parallel::map(2, vec![0, 1], || (), build).into_iter();
        let tables = [(); 2].map(|()| tables.next().expect("a table for each side"));
        Self { classes: lengths.len(), lengths, tables }
    }

    pub fn widths(&self) -> [usize; 2] {
        self.tables.each_ref().map(|table| table.first_atoms.len())
    }
}

fn table(vocabulary: &Vocabulary, texts: &[&[u8]], splitter: &Splitter, lends: bool) -> Table {
    let mut table = Table {
        bytes: Vec::new(),
        atoms: Vec::new(),
        tokens: Vec::new(),
        beginnings: Beginnings::default(),
        shifted: Default::default(),
        first_atoms: Vec::new(),
    };
    for (id, text) in texts.iter().enumerate() {
        let offset = table.bytes.len();
        table.bytes.push(b' ');
        table.bytes.extend(vocabulary.bytes(id as u32));
        let spaced = &table.bytes[offset..];
        let token = Token {
            start: offset as u32 + 1,
            end: table.bytes.len() as u32,
            whole_atom: REST,
            has_siblings: false,
            is_text: !text.is_empty(),
            lends: lends && text.ends_with(b"  "),
        };
        let kept = spaced.len() - usize::from(token.lends);
        table.atoms.extend((0..spaced.len()).map(|at| match at {
            0 if !lends => OTHER,
            _ if at == kept => splitter.longest(b" "),
            // A token may begin here: with a lent space, as it is, or without its own.
            0..=2 => splitter.as_encoded(&spaced[at..kept]),
            _ => splitter.longest(&spaced[at..kept]),
        }));
        table.bytes.push(0);
        table.atoms.push(REST);
        table.tokens.push(token);
        if !token.is_text {
            table.atoms[offset + 1] = if vocabulary.is_stop(id as u32) { STOP } else { OTHER };
        }
        table.first_atoms.push(table.atoms[offset + 1]);
    }
    table
}

/// Finds the atom that some bytes of one side begin with.
struct Splitter<'a> {
    index: &'a FxHashMap<&'a [u8], u32>,
    /// The other side's, then this side's.
    merges: [&'a Merges<'a>; 2],
}

impl Splitter<'_> {
    fn longest(&self, bytes: &[u8]) -> u32 {
        let shorter = (1..bytes.len().min(LONGEST_SEARCH)).rev();
        let mut lengths = std::iter::once(bytes.len()).chain(shorter);
        lengths.find_map(|len| self.index.get(&bytes[..len])).map_or(OTHER, |&atom| atom)
    }

    /// That of the token with which the other side would begin to write `bytes`.
    fn as_encoded(&self, bytes: &[u8]) -> u32 {
        let mut piece = bytes;
        for merges in self.merges {
            if !self.index.contains_key(piece) && piece.len() <= LONGEST_SEARCH {
                piece = merges.first_token(piece);
            }
        }
        match self.longest(piece) {
            OTHER => self.longest(bytes),
            atom => atom,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_place_in_a_token_has_the_atom_that_begins_there() {
        let student = Vocabulary::of(&["2", "0", "20", "202", "20x", " 2", "0x"]);
        let teacher = Vocabulary::of(&["0", "2", "20"]);
        let atoms = Atoms::new([&student, &teacher], [10, 5], [false; 2]);
        let (two, zero, twenty) = (3, 4, 5);
        let table = &atoms.tables[0];
        assert_eq!(
            table.first_atoms,
            [STOP, OTHER, two, zero, twenty, twenty, twenty, OTHER, zero, OTHER]
        );
        let ids = |found: &[Beginning]| Vec::from_iter(found.iter().map(|of| of.id));
        assert_eq!(ids(table.beginnings.of(twenty)), [6, 4, 5]);
        assert_eq!(ids(table.beginnings.of_both(twenty, two)), [5]);
        assert!(table.beginnings.of_both(twenty, zero).is_empty());
        let places =
            |id| Vec::from_iter((table.start(id)..=table.end(id)).map(|at| table.atom(at)));
        assert_eq!((places(5), places(7)), (vec![twenty, zero, two, REST], vec![OTHER, two, REST]));
    }

    #[test]
    fn a_token_begins_as_the_other_side_would_write_it() {
        let student = Vocabulary::of(&["a", "b", "c", "bc", "ab"]);
        let teacher = Vocabulary::of(&["a", "b", "c", "ab", "abc"]);
        let table = &Atoms::new([&student, &teacher], [7, 7], [false; 2]).tables[1];
        // The student writes `a`·`bc`, although `ab` is the longest atom that fits.
        assert_eq!(table.first_atoms[6], table.first_atoms[2]);
    }
}
