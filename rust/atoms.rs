//! Atoms: the byte strings that are a token in both vocabularies, and every token split into them.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::vocabulary::Vocabulary;

/// Every stop token.
pub const STOP: u32 = 0;
/// A special, padded or shadowed id, or a byte that no atom covers.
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
    /// Only where this side's indents are whole and the other's are not.
    pub lending: Option<Lending>,
    pub first_atoms: Vec<u32>,
    /// How many bytes each id spells, counting none for a stop token.
    pub lengths: Vec<usize>,
}

/// Moves the last space of an indent to the next word, where the other tokenizer puts it.
pub struct Lending {
    /// Whether each id ends with an indent, and is split without its last space.
    pub lends: Vec<bool>,
    /// For the token after one that lends: split with that space in front.
    pub spaced: Splits,
}

pub struct Atoms {
    /// The number of atoms, plus [`STOP`], [`OTHER`] and [`REST`].
    pub classes: usize,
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
        let teacher: FxHashSet<&[u8]> = spellings(1).collect();
        // Where indents differ, both sides must begin one at its first space, not with the newline.
        let cuts_indent = |bytes: &[u8]| {
            whole_indents[0] != whole_indents[1]
                && bytes.ends_with(b" ")
                && bytes.iter().any(|&byte| byte != b' ')
        };
        let mut index = FxHashMap::default();
        for bytes in spellings(0).filter(|bytes| teacher.contains(bytes) && !cuts_indent(bytes)) {
            let atom = REST + 1 + index.len() as u32;
            index.entry(bytes).or_insert(atom);
        }
        let tables = [0, 1].map(|side| {
            let lends = whole_indents[side] && !whole_indents[1 - side];
            table(vocabularies[side], &texts[side], &index, lends)
        });
        Self { classes: REST as usize + 1 + index.len(), tables }
    }

    pub fn widths(&self) -> [usize; 2] {
        self.tables.each_ref().map(|table| table.lengths.len())
    }
}

fn table(
    vocabulary: &Vocabulary,
    texts: &[&[u8]],
    index: &FxHashMap<&[u8], u32>,
    lends: bool,
) -> Table {
    let width = texts.len();
    let ids = || 0..width as u32;
    let is_lender = |id: u32| lends && texts[id as usize].ends_with(b"  ");
    let splits = |added: &[u8], dropped: &[u8]| {
        let mut spelling = Vec::new();
        Splits::new(width, |id, atoms| match texts[id as usize] {
            _ if vocabulary.is_stop(id) => atoms.push(STOP),
            [] => atoms.push(OTHER),
            bytes => {
                spelling.clear();
                spelling.extend(added.iter().chain(bytes.strip_prefix(dropped).unwrap_or(bytes)));
                spelling.truncate(spelling.len() - usize::from(is_lender(id)));
                split_longest_first(&spelling, index, atoms)
            }
        })
    };
    let whole = splits(b"", b"");
    let length = |id| if vocabulary.is_stop(id) { 0 } else { vocabulary.bytes(id).len() };
    Table {
        first_atoms: ids().map(|id| whole.of(id)[0]).collect(),
        lengths: ids().map(length).collect(),
        lending: lends
            .then(|| Lending { lends: ids().map(is_lender).collect(), spaced: splits(b" ", b"") }),
        unspaced: splits(b"", b" "),
        whole,
    }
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
        let atoms = Atoms::new([&student, &teacher], [10, 5], [false; 2]);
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
