//! Atoms: the byte strings that are a token in both vocabularies, and which one any token goes on with.

use rustc_hash::FxHashMap;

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
pub type Cursor = usize;

/// One vocabulary. Each token is stored as a space that it may be lent, its bytes, and an end mark.
pub struct Table {
    bytes: Vec<u8>,
    /// The atom that begins at each place.
    atoms: Vec<u32>,
    offsets: Vec<usize>,
    /// Ids in order of their first atom.
    sorted: Vec<u32>,
    pub first_atoms: Vec<u32>,
    /// Whether each id has bytes, and is one that the encoder writes them with.
    pub is_text: Vec<bool>,
    /// Whether each id ends with an indent whose last space the other side gives to the next word.
    pub lends: Vec<bool>,
}

impl Table {
    pub fn start(&self, id: u32) -> Cursor {
        self.offsets[id as usize] + 1
    }

    pub fn end(&self, id: u32) -> Cursor {
        self.offsets[id as usize + 1] - 1
    }

    pub fn atom(&self, at: Cursor) -> u32 {
        self.atoms[at]
    }

    /// The bytes of `id` from `at` on.
    pub fn rest(&self, id: u32, at: Cursor) -> &[u8] {
        &self.bytes[at..self.end(id)]
    }

    pub fn spelling(&self, id: u32) -> &[u8] {
        self.rest(id, self.start(id))
    }

    pub fn beginning_with(&self, atom: u32) -> &[u32] {
        let first = |id: &u32| self.first_atoms[*id as usize];
        let from = &self.sorted[self.sorted.partition_point(|id| first(id) < atom)..];
        &from[..from.partition_point(|id| first(id) == atom)]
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
            table(vocabularies[side], &texts[side], &splitter, lends)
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
        offsets: vec![0],
        sorted: (0..texts.len() as u32).collect(),
        first_atoms: Vec::new(),
        is_text: texts.iter().map(|text| !text.is_empty()).collect(),
        lends: texts.iter().map(|text| lends && text.ends_with(b"  ")).collect(),
    };
    for id in 0..texts.len() {
        let offset = table.bytes.len();
        table.bytes.push(b' ');
        table.bytes.extend(vocabulary.bytes(id as u32));
        let spaced = &table.bytes[offset..];
        let kept = spaced.len() - usize::from(table.lends[id]);
        table.atoms.extend((0..spaced.len()).map(|at| match at {
            0 if !lends => OTHER,
            _ if at == kept => splitter.longest(b" "),
            // A token may begin here: with a lent space, as it is, or without its own.
            0..=2 => splitter.as_encoded(&spaced[at..kept]),
            _ => splitter.longest(&spaced[at..kept]),
        }));
        table.bytes.push(0);
        table.atoms.push(REST);
        table.offsets.push(table.bytes.len());
        if !table.is_text[id] {
            table.atoms[offset + 1] = if vocabulary.is_stop(id as u32) { STOP } else { OTHER };
        }
        table.first_atoms.push(table.atoms[offset + 1]);
    }
    table.sorted.sort_by_key(|&id| table.first_atoms[id as usize]);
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
        assert_eq!(table.beginning_with(twenty), [4, 5, 6]);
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
