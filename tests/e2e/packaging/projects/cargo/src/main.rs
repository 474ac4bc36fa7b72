// A comment.
fn main() {
    println!("{}", five::five());
}

#[test]
fn it_is_five() {
    assert_eq!(five::five(), 5);
}
