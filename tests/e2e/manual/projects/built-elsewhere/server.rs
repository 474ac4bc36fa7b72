fn main() {
    std::fs::write("/run/started", "").unwrap();
    wait();
}

fn wait() {
    loop {
        std::thread::park();
    }
}
