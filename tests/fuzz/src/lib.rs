//! One fuzz target for each parser of ours. `seeds/NAME/` has valid inputs for each, from which both
//! libFuzzer and the property tests start.

mod language;
mod watch;

use store_agent::{Event, receive, send};

/// It panics if something that must hold does not, and says whether the parser took the input.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 21] = [
    ("agent", agent),
    ("apt", store_packages::fuzzing::apt),
    ("archive", store_builder::fuzzing::archive),
    ("c-marks", store_suite::fuzzing::marks),
    ("cache-document", store_remote::fuzzing::cache_document),
    ("control", store_packages::fuzzing::control),
    ("counters", store_coverage::fuzzing::counters),
    ("deb", store_packages::fuzzing::deb),
    ("derivation", store_core::fuzzing::derivation),
    ("export", store_core::fuzzing::export),
    ("exporter", store_fuse::fuzz_request),
    ("frames", store_machine::fuzz_frames),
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

fn agent(mut bytes: &[u8]) -> bool {
    let Ok(event) = receive::<Event>(&mut bytes) else { return false };
    let (mut frame, mut again) = (Vec::new(), Vec::new());
    send(&mut frame, &event).expect("what was received can be sent");
    // As bytes, since a NaN is not equal to itself.
    receive::<Event>(&mut &frame[..]).and_then(|it| send(&mut again, &it)).expect("likewise");
    assert_eq!(again, frame);
    true
}
