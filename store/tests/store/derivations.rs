//! Tests of writing, parsing and resolving derivations.

use std::collections::BTreeMap;

use proptest::prelude::*;
use store_core::{
    CAHash, ContentAddressMethod, Derivation, DerivationOutput, HashAlgorithm, NixHash, StorePath,
    upstream_placeholder,
};

fn path(byte: u8, name: &str) -> StorePath {
    StorePath::from_parts([byte; 20], name).unwrap()
}

/// Returns a derivation that has every kind of output, and `text` in each free-form field.
fn derivation(text: Vec<u8>) -> Derivation {
    let outputs = [
        ("a", DerivationOutput::InputAddressed(path(1, "x"))),
        ("b", DerivationOutput::Deferred),
        ("c", DerivationOutput::Floating(ContentAddressMethod::Nar, HashAlgorithm::Sha256)),
        ("out", DerivationOutput::Fixed(CAHash::Flat(NixHash::Sha1([7; 20])))),
    ];
    Derivation {
        name: "x".into(),
        outputs: outputs.map(|(name, output)| (name.to_owned(), output)).into(),
        input_derivations: [(path(2, "y.drv"), ["dev".into(), "out".into()].into())].into(),
        input_sources: [path(3, "z")].into(),
        system: "x86_64-linux".into(),
        builder: text.clone().into(),
        args: vec![text.clone().into(), "".into()],
        env: BTreeMap::from([(text.clone().into(), text.into())]),
    }
}

proptest! {
    #![proptest_config(crate::fixed_seed(256))]

    #[test]
    fn aterm_round_trips_and_is_refused_if_truncated(text: Vec<u8>, cut: prop::sample::Index) {
        let derivation = derivation(text);
        let drv_path = path(0, "x.drv");
        let aterm = derivation.to_aterm();
        prop_assert_eq!(Derivation::from_aterm(&drv_path, &aterm).unwrap(), derivation);
        prop_assert!(Derivation::from_aterm(&drv_path, &aterm[..cut.index(aterm.len())]).is_err());
    }
}

#[test]
fn resolving_replaces_placeholders_with_paths() {
    let [dev, out] = ["dev", "out"].map(|output| upstream_placeholder(&path(2, "y.drv"), output));
    let resolved = derivation(format!("/{dev}/include:{out}{out}").into());
    let resolved = resolved.resolve(|_, output| Ok(path(9, output))).unwrap();
    let [dev, out] = ["dev", "out"].map(|output| path(9, output));
    let expected = format!("/{dev}/include:{out}{out}");
    assert_eq!(resolved.variable(&expected), Some(expected.as_bytes()));
    assert_eq!([&resolved.builder, &resolved.args[0]], [&expected; 2]);
    assert_eq!(resolved.input_sources, [path(3, "z"), dev, out].into());
    assert!(resolved.input_derivations.is_empty());
}
