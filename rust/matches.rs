//! Which ids of two vocabularies stand for the same bytes.

use rustc_hash::FxHashMap;

use crate::vocabulary::Vocabulary;

/// One-to-one `[student id, teacher id]` pairs in student order, the two main stop tokens included.
pub fn match_ids(student: &Vocabulary, teacher: &Vocabulary) -> Vec<[u32; 2]> {
    let teacher_ids = emitted_ids(teacher);
    let mut pairs: Vec<[u32; 2]> = emitted_ids(student)
        .into_iter()
        .filter_map(|(bytes, id)| Some([id, *teacher_ids.get(bytes)?]))
        .collect();
    if let (Some(student_stop), Some(teacher_stop)) = (student.main_stop(), teacher.main_stop()) {
        pairs.retain(|pair| pair[0] != student_stop && pair[1] != teacher_stop);
        pairs.push([student_stop, teacher_stop]);
    }
    pairs.sort_unstable();
    pairs
}

/// For each spelling, the id that the encoder emits.
fn emitted_ids(vocabulary: &Vocabulary) -> FxHashMap<&[u8], u32> {
    let mut ids = FxHashMap::with_capacity_and_hasher(vocabulary.size(), Default::default());
    for id in (0..vocabulary.size() as u32).filter(|&id| !vocabulary.bytes(id).is_empty()) {
        let best = ids.entry(vocabulary.bytes(id)).or_insert(id);
        if vocabulary.kind(id) > vocabulary.kind(*best) {
            *best = id;
        }
    }
    ids
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vocabulary::Kind;

    #[test]
    fn the_emitted_id_wins_and_main_stops_match() {
        let tokens = [
            (Kind::FallbackByte, "a"),
            (Kind::FallbackByte, "\n"),
            (Kind::Piece, "a"),
            (Kind::Piece, "  "),
            (Kind::Added, "  "),
            (Kind::Special, "</s>"),
            (Kind::Special, "<s>"),
        ];
        let student = Vocabulary::new(tokens.map(|(kind, text)| (kind, text.into())));
        let teacher = Vocabulary::of(&["a", "\n", "  ", "b", "<s>"]);
        let pairs = match_ids(&student.with_stops(&[5, 6]).unwrap(), &teacher);
        assert_eq!(pairs, [[1, 3], [2, 2], [4, 4], [5, 0]]);
    }
}
