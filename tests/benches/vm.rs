//! Times whole runs of `store vm`: a cache hit on `examples/greet`, and a cold run of an empty
//! test. It also times `store run --vm`. The last two alternate with the stock baseline, which boots Debian in QEMU without
//! `store`.

#[path = "support/baseline.rs"]
mod baseline;
mod support;

use std::process::Command;

use crate::baseline::Baseline;
use crate::support::{Samples, bench_directory, print_figure, sample_alternately, store, time};

/// A test that boots one guest without systemd and runs one trivial command.
const EMPTY: &str = r#"{
  nodes.machine.systemd.enable = false;
  testScript = "machine.succeed('true')";
}"#;

fn main() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/greet");
    store_core::files::remove(&bench_directory().join("greet")).unwrap();
    time(Command::new("cp").args(["-R", example]).arg(bench_directory()));
    store_core::files::remove(&bench_directory().join("greet/store.lock")).unwrap();
    let greet = || store(&["vm", "greet"]);
    let empty = || store(&["vm", "--cold", "--accel", "tcg", "-E", EMPTY]);
    let command = || store(&["run", "--vm", "--", "true"]);
    let baseline = Baseline::prepare();
    // These untimed runs download and build what the tests need, and cache the result of `greet`.
    time(&mut empty());
    time(&mut greet());
    time(&mut command());

    let cached: Samples = (0..31).map(|_| time(&mut greet())).collect();
    let [ours, one_command, stock] =
        sample_alternately(3, || [time(&mut empty()), time(&mut command()), baseline.boot()]);
    println!(
        "greet, cached      {cached}\nan empty test      {ours}\nstore run --vm     {one_command}"
    );
    println!("the stock baseline {stock}");
    print_figure("the empty test, as a ratio to the baseline", ours.median() / stock.median());
    print_figure(
        "store run --vm, as a ratio to the baseline",
        one_command.median() / stock.median(),
    );
}
