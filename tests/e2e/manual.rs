//! Runs every example in the manual, and checks the manual's links and its generated pages.
//!
//! The `examples!` table below says which test runs which fenced code block. It names a block as
//! `PAGE#HEADING`, followed by a number if the block is not the first under that heading. The tests
//! read the blocks from the pages, so they run what a reader would copy.
//!
//! `manual/projects/` has the files that the examples mention. `manual/stand-ins/` has fake
//! versions of programs such as `sudo` and `ssh`, which would otherwise change this host or contact
//! another one.

mod blocks;
mod checkout;
mod ci;
mod commands;
mod converge;
mod images;
mod language;
mod machines;
mod output;
mod packages;
mod projects;
mod protocol;
mod references;
mod sharing;
mod shell;
mod tutorial;
mod variants;

use std::collections::BTreeSet;

use self::blocks::Block;

/// The top directory of this repository.
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Defines one test for each row. The test calls the row's function, and passes it the code blocks
/// whose [IDs](Block::id) the row lists. `TESTED_BLOCKS` collects the IDs of all rows.
macro_rules! examples {
    ($($(#[$attribute:meta])* $module:ident::$test:ident($($id:literal),+);)*) => {
        const TESTED_BLOCKS: &[&str] = &[$($($id),+),*];
        $(
            #[test]
            $(#[$attribute])*
            fn $test() {
                $module::$test($(&Block::find($id)),+);
            }
        )*
    };
}

examples! {
    checkout::the_readme_runs_the_example_and_the_tests("README.md#store");
    checkout::the_fuzz_command_names_a_target_and_its_seeds("architecture.md#tests");
    checkout::the_examples_run_together_or_alone("examples.md#examples");
    checkout::the_apparmor_commands_load_a_profile_for_the_program("install.md#apparmor");

    ci::the_workflow_keeps_the_store_and_the_report("ci.md#github-actions");
    ci::shards_and_reruns_keep_their_reports_although_gc_fails("ci.md#shards");
    ci::gitlab_keeps_each_shards_store_and_report_although_gc_fails("ci.md#gitlab");

    commands::an_edited_comment_reruns_no_test("building.md#what-is-rebuilt");
    commands::the_settings_file_sets_the_root_and_the_mirrors("commands.md#settings");
    commands::run_compiles_a_file_and_gives_a_shell("run.md#running-a-command");
    commands::run_caches_pytest_and_its_report("run.md#caching-a-run");
    commands::gc_lists_and_removes_only_garbage("store.md#collecting-garbage");
    commands::suite_prints_the_summary("suite.md#test-comp-suites");

    converge::converge_reports_the_action_that_undoes_another(
        "converge.md#configuration-scripts",
        "converge.md#configuration-scripts 2",
        "converge.md#configuration-scripts 3",
        "converge.md#findings"
    );
    converge::converge_accepts_a_manifest_or_a_playbook("converge.md#configuration-scripts");
    converge::puppet_finds_modules_in_a_directory_and_in_a_package("converge.md#puppet");

    images::two_images_reach_each_other("images.md#container-images");
    images::a_compose_file_runs_from_the_command_line_and_from_pytest(
        "compose.md#coming-from-docker-compose-and-testcontainers",
        "compose.md#tests-in-pytest"
    );

    language::the_fetchers_get_an_archive_a_commit_and_a_work_tree("language.md#fetching");
    language::an_error_shows_its_position_and_a_suggestion("language.md#errors");

    machines::the_web_specs_reach_nginx("README.md#store 2", "tests.md#tests");
    machines::cases_share_their_first_step("cases.md#cases");
    machines::a_debian_service_is_configured_through_etc("nixos.md#nodes");
    machines::an_api_waits_for_its_migration("machines.md#the-order-of-jobs");
    machines::a_mock_answers_for_an_outside_name("machines.md#outside-services");
    machines::a_kernel_module_is_built_and_loaded("machines.md#kernels-and-modules");
    machines::a_nodes_backend_overrides_the_flag("containers.md#containers", "containers.md#containers 2");
    machines::fail_names_the_missing_package("scripts.md#commands");
    machines::watches_count_suspend_and_can_be_denied(
        "watches.md#watches-and-probes",
        "watches.md#what-may-be-watched"
    );

    packages::a_machine_has_packages_of_every_origin(
        "packages.md#your-own-deb",
        "packages.md#further-repositories",
        "packages.md#python-packages",
        "packages.md#your-own-sources"
    );

    projects::the_spec_of_the_nix_page_passes("nix.md#the-nix-that-a-spec-needs");
    projects::a_rust_server_answers("rust.md#rust-projects");
    projects::a_python_server_answers("python.md#python-projects");
    #[ignore = "installing npm takes minutes; run it with scripts/test --all"]
    projects::a_node_server_answers("node.md#nodejs-projects");
    #[ignore = "compiling Go's standard library takes minutes; run it with scripts/test --all"]
    projects::a_go_server_answers("go.md#go-projects");
    projects::a_guest_creates_a_bridge("run.md#in-a-virtual-machine");
    projects::cargo_test_runs_in_a_guest("rust.md#running-cargo-test-in-a-machine");
    #[ignore = "it needs cargo-nextest and Go from conda-forge; run it with scripts/test --all"]
    projects::nextest_and_go_test_give_each_test_a_fresh_guest(
        "rust.md#running-cargo-test-in-a-machine",
        "go.md#running-go-test-in-a-machine"
    );
    protocol::a_fork_answers_as_the_transcripts_show(
        "protocol.md#the-script-protocol",
        "pytest.md#other-languages"
    );
    protocol::the_pytest_plugin_installs_and_runs_the_tests(
        "pytest.md#pytest-and-other-test-tools",
        "pytest.md#pytest-and-other-test-tools 2"
    );

    sharing::a_closure_moves_in_a_file_or_through_ssh("store.md#moving-closures");
    sharing::the_server_accepts_a_push_with_its_generated_token(
        "serve.md#the-cache-server",
        "serve.md#the-cache-server 2"
    );
    sharing::the_server_lets_only_write_tokens_write("serve.md#the-cache-server 3");
    #[ignore = "it needs an S3 server from conda-forge; run it with scripts/test --all"]
    sharing::a_laptop_gets_the_pass_from_a_bucket("caches.md#caches");
    sharing::a_test_runs_on_a_cluster_with_tls_and_a_token("remote.md#running-on-a-cluster");

    variants::sanitizers_and_a_replacement_change_the_packages("variants.md#variants-and-replacements");
    variants::programs_built_elsewhere_are_measured("coverage.md#programs-built-elsewhere");
    #[ignore = "it takes minutes to compile Debian's nginx; run it with scripts/test --all"]
    variants::nginx_is_rebuilt_with_a_patch_a_variant_and_coverage(
        "packages.md#rebuilding-debians-packages",
        "variants.md#your-own-variants",
        "variants.md#variants-and-replacements",
        "coverage.md#coverage"
    );
}

/// Pages whose blocks need no row in the table. The module `tutorial` runs all of `tutorial.md`,
/// and the module `references` generates the other pages.
const TESTED_PAGES: [&str; 5] = ["tutorial.md", "api.md", "flags.md", "library.md", "options.md"];

/// Blocks that hold a diagram, and so have nothing to run.
const DIAGRAMS: [&str; 1] = ["architecture.md#architecture"];

#[test]
fn every_block_is_run_by_a_test() {
    let found: BTreeSet<String> = Block::all()
        .into_iter()
        .filter(|block| !TESTED_PAGES.contains(&block.page.as_str()))
        .map(|block| block.id())
        .collect();
    let listed: BTreeSet<String> =
        TESTED_BLOCKS.iter().chain(&DIAGRAMS).map(|id| id.to_string()).collect();
    let untested: Vec<_> = found.difference(&listed).collect();
    let missing: Vec<_> = listed.difference(&found).collect();
    assert!(
        untested.is_empty() && missing.is_empty(),
        "the table in {} does not match the manual\n\
         blocks that no test runs: {untested:?}\n\
         blocks that the manual no longer has: {missing:?}",
        file!()
    );
}
