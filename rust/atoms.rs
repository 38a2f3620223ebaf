//! Atoms: the byte strings that are a token in both vocabularies, and every token split into them.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::vocabulary::Vocabulary;

/// Every stop token.
pub const STOP: u32 = 0;
/// A special or padded id, or a byte that no atom covers.
pub const OTHER: u32 = 1;
/// Not an atom, but the class of whatever cannot be known in mid-token.
pub const REST: u32 = 2;

/// Each token's atoms, searchable by prefix.
pub struct Splits {
    atoms: Vec<u32>,
    offsets: Vec<usize>,
    /// Ids in the order of their atom sequences, so that those with one prefix lie together.
    sorted: Vec<u32>,
}

impl Splits {
    fn new(width: usize, mut split: impl FnMut(u32, &mut Vec<u32>)) -> Self {
        let mut splits = Self { atoms: Vec::new(), offsets: vec![0], sorted: Vec::new() };
        let mut sorted: Vec<u32> = (0..width as u32).collect();
        for &id in &sorted {
            split(id, &mut splits.atoms);
            splits.offsets.push(splits.atoms.len());
        }
        sorted.sort_by_key(|&id| splits.of(id));
        Self { sorted, ..splits }
    }

    pub fn of(&self, id: u32) -> &[u32] {
        &self.atoms[self.offsets[id as usize]..self.offsets[id as usize + 1]]
    }

    /// The ids whose atoms begin with `prefix`: those that end there, then the rest by next atom.
    pub fn starting_with(&self, prefix: &[u32]) -> &[u32] {
        let from = &self.sorted[self.sorted.partition_point(|&id| self.of(id) < prefix)..];
        &from[..from.partition_point(|&id| self.of(id).starts_with(prefix))]
    }
}

/// One vocabulary in atoms.
pub struct Table {
    pub whole: Splits,
    /// For the first token of a side that has an extra space: split without a leading space.
    pub unspaced: Splits,
    pub first_atoms: Vec<u32>,
    /// For each class, whether some token begins with it.
    pub begins_token: Vec<bool>,
    /// How many bytes each id spells, counting none for a stop token.
    pub lengths: Vec<usize>,
}

pub struct Atoms {
    /// The number of atoms, plus [`STOP`], [`OTHER`] and [`REST`].
    pub classes: usize,
    pub tables: [Table; 2],
}

impl Atoms {
    /// Student first. Each table covers exactly the ids of that side's head.
    pub fn new(vocabularies: [&Vocabulary; 2], widths: [usize; 2]) -> Self {
        let spellings = |side: usize| {
            let vocabulary = vocabularies[side];
            let text = (0..widths[side] as u32).filter(|&id| !vocabulary.is_stop(id));
            text.map(|id| vocabulary.bytes(id)).filter(|bytes| !bytes.is_empty())
        };
        let teacher: FxHashSet<&[u8]> = spellings(1).collect();
        let mut index = FxHashMap::default();
        for bytes in spellings(0).filter(|bytes| teacher.contains(bytes)) {
            let atom = REST + 1 + index.len() as u32;
            index.entry(bytes).or_insert(atom);
        }
        let classes = REST as usize + 1 + index.len();
        Self {
            classes,
            tables: [0, 1].map(|side| table(vocabularies[side], widths[side], &index, classes)),
        }
    }

    pub fn widths(&self) -> [usize; 2] {
        self.tables.each_ref().map(|table| table.lengths.len())
    }
}

fn table(
    vocabulary: &Vocabulary,
    width: usize,
    index: &FxHashMap<&[u8], u32>,
    classes: usize,
) -> Table {
    let splits = |dropped: &[u8]| {
        Splits::new(width, |id, atoms| match vocabulary.bytes(id) {
            _ if vocabulary.is_stop(id) => atoms.push(STOP),
            [] => atoms.push(OTHER),
            bytes => {
                split_longest_first(bytes.strip_prefix(dropped).unwrap_or(bytes), index, atoms)
            }
        })
    };
    let whole = splits(b"");
    let first_atoms: Vec<u32> = (0..width as u32).map(|id| whole.of(id)[0]).collect();
    let mut begins_token = vec![false; classes];
    first_atoms.iter().for_each(|&atom| begins_token[atom as usize] = true);
    let length = |id| if vocabulary.is_stop(id) { 0 } else { vocabulary.bytes(id).len() };
    let lengths = (0..width as u32).map(length).collect();
    Table { whole, unspaced: splits(b" "), first_atoms, begins_token, lengths }
}

fn split_longest_first(mut bytes: &[u8], index: &FxHashMap<&[u8], u32>, atoms: &mut Vec<u32>) {
    while !bytes.is_empty() {
        let longest =
            (1..=bytes.len()).rev().find_map(|len| Some((len, *index.get(&bytes[..len])?)));
        let (len, atom) = longest.unwrap_or((1, OTHER));
        atoms.push(atom);
        bytes = &bytes[len..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_split_into_the_longest_shared_pieces() {
        let student = Vocabulary::of(&["2", "0", "20", "202", "20x", " 2", "0x"]);
        let teacher = Vocabulary::of(&["0", "2", "20"]);
        let atoms = Atoms::new([&student, &teacher], [10, 5]);
        let (two, zero, twenty) = (3, 4, 5);
        let table = &atoms.tables[0];
        assert_eq!(
            table.first_atoms,
            [STOP, OTHER, two, zero, twenty, twenty, twenty, OTHER, zero, OTHER]
        );
        assert_eq!(table.whole.of(5), [twenty, two]);
        assert_eq!(table.whole.starting_with(&[twenty]), [4, 6, 5]);
        assert_eq!((table.whole.of(7), table.unspaced.of(7)), (&[OTHER, two][..], &[two][..]));
    }
}
