//! Whole runs of `store vm`, beside the stock baseline.

#[path = "support/baseline.rs"]
mod baseline;
mod support;

use std::process::Command;

use crate::baseline::Baseline;
use crate::support::{Samples, folder, in_turn, judge, store, time};

const EMPTY: &str = r#"{
  nodes.machine.systemd.enable = false;
  testScript = "machine.succeed('true')";
}"#;

fn main() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/greet");
    store_core::files::remove(&folder().join("greet")).unwrap();
    time(Command::new("cp").args(["-R", example]).arg(folder()));
    store_core::files::remove(&folder().join("greet/store.lock")).unwrap();
    let greet = || store(&["vm", "greet"]);
    let empty = || store(&["vm", "--cold", "--accel", "tcg", "-E", EMPTY]);
    let baseline = Baseline::prepare();
    // These fill the store.
    time(&mut empty());
    time(&mut greet());

    let remembered: Samples = (0..31).map(|_| time(&mut greet())).collect();
    let [ours, stock] = in_turn(3, || [time(&mut empty()), baseline.boot()]);
    println!(
        "greet, remembered  {remembered}\nan empty test      {ours}\nthe stock baseline {stock}"
    );
    judge("greet, remembered, in seconds", remembered.median(), 0.15);
    judge("an empty test over the stock baseline", ours.median() / stock.median(), 0.25);
}
