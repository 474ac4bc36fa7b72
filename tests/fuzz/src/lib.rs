//! Fuzz targets for the parsers in this workspace.
//!
//! `seeds/NAME/` has valid inputs for the target `NAME`. Both libFuzzer and the test in
//! `tests/mutations.rs` start from those inputs.

mod language;
mod watch;

use store_agent::{Event, receive, send};

/// A fuzz target. It returns whether the parser accepted the input, and panics if it finds a bug.
pub type Target = fn(&[u8]) -> bool;

/// Every fuzz target, with its name.
pub const TARGETS: [(&str, Target); 23] = [
    ("agent", agent),
    ("apt", store_packages::fuzzing::apt),
    ("archive", store_builder::fuzzing::archive),
    ("c-marks", store_suite::fuzzing::marks),
    ("cache-document", store_remote::fuzzing::cache_document),
    ("compose", compose),
    ("control", store_packages::fuzzing::control),
    ("counters", store_coverage::fuzzing::counters),
    ("deb", store_packages::fuzzing::deb),
    ("derivation", store_core::fuzzing::derivation),
    ("export", store_core::fuzzing::export),
    ("exporter", store_fuse::fuzz_request),
    ("frames", store_machine::fuzz_frames),
    ("image-layer", store_packages::fuzzing::image_layer),
    ("kernel", store_vmimage::fuzz_kernel),
    ("language", language::syntax),
    ("lock", store_packages::fuzzing::lock),
    ("nar", store_builder::fuzzing::nar),
    ("record", store_core::fuzzing::record),
    ("regex", language::regex),
    ("root-table", store_core::fuzzing::root_table),
    ("strings", language::strings),
    ("watch", watch::plan),
];

/// Loads a Compose file that has no other files beside it.
fn compose(bytes: &[u8]) -> bool {
    let directory = tempfile::tempdir().expect("a temporary directory can be created");
    let file = directory.path().join("compose.yaml");
    std::fs::write(&file, bytes).expect("the temporary directory is writable");
    let request = store_compose::Request {
        files: vec![file],
        find_override: false,
        profiles: Vec::new(),
        environment: [].into(),
        process_variable: &|_| None,
    };
    store_compose::load(&request).is_ok()
}

/// Decodes an event from the agent, which is the program that serves the host's requests inside a
/// virtual machine. Checks that it survives a round trip.
fn agent(mut bytes: &[u8]) -> bool {
    let Ok(event) = receive::<Event>(&mut bytes) else { return false };
    let mut frame = Vec::new();
    let mut second_frame = Vec::new();
    send(&mut frame, &event).expect("a received event can be sent");
    // Compare the encoded frames and not the events, because a NaN does not equal itself.
    receive::<Event>(&mut &frame[..])
        .and_then(|event| send(&mut second_frame, &event))
        .expect("a sent event can be received and sent again");
    assert_eq!(second_frame, frame);
    true
}
