use super::*;

#[test]
fn a_part_of_a_part_outlives_the_whole() {
    let whole = Bytes::from(b"hello".to_vec());
    let part = whole.slice(1..5).unwrap().slice(1..3).unwrap().clone();
    drop(whole);
    assert_eq!(part, Bytes::from(b"ll".to_vec()));
    assert_ne!(part, Bytes::default());
}

#[test]
fn a_weak_reference_gives_the_bytes_only_while_something_else_holds_them() {
    let part = Bytes::from(b"hello".to_vec()).into_slice(1..3).unwrap();
    let weak = part.downgrade();
    assert_eq!(*weak.upgrade().unwrap(), *b"el");
    drop(part);
    weak.prefetch(0, usize::MAX);
    assert_eq!((weak.upgrade(), weak.size()), (None, 2));
}

#[test]
fn a_range_outside_the_bytes_gives_no_part() {
    let part = Bytes::from(b"hello".to_vec()).slice(0..2).unwrap();
    for (start, end) in [(0, 3), (3, 3), (2, 1), (1, usize::MAX)] {
        assert!(part.slice(start..end).is_none());
    }
}

#[test]
fn bytes_are_moved_only_within_their_own_buffer() {
    let whole = Bytes::from(b"hello".to_vec());
    let (weak, mut part, mut other) = (whole.downgrade(), whole.into_slice(0..1).unwrap(), Bytes::from(b"x".to_vec()));
    assert!(weak.reslice(&mut part, 1, 2) && *part == *b"el");
    assert!(weak.reslice(&mut part, 3, usize::MAX) && *part == *b"lo");
    assert!(!weak.reslice(&mut part, 6, 0) && *part == *b"lo");
    drop(part);
    assert!(!weak.reslice(&mut other, 0, 1) && *other == *b"x");
}
