fn unused() -> usize {
    7 // unused
}

fn say(word: &str) {
    println!("{word}"); // said
}

fn main() {
    for word in std::env::args().skip(1) {
        if word == "wait" {
            println!("waiting"); // waiting
            std::thread::sleep(std::time::Duration::MAX);
        } else if word.len() > 99 {
            println!("{}", unused());
        } else {
            say(&word);
        }
    }
}
