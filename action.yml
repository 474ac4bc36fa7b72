# The GitHub Action that runs a repository's system tests with `store vm`. docs/guides/ci.md describes it.
# `store` is the program. "The store" is the directory in which it keeps packages and results.
#
# Every input reaches the shell through `env`, so that the shell never takes an input for code.
name: store
description: Runs system tests with store, caches its packages and results between runs, and uploads the report

inputs:
  arguments:
    description: More arguments for `store vm --locked`, such as the specs to run, with one argument on each line
    default: ""
  working-directory:
    description: The directory in which to run `store vm`
    default: .
  shard:
    description: Runs only part K of N of the tests, written as K/N
    default: ""
  name:
    description: A part of the cache's key and of the artifact's name. In a matrix, the default is the job's position
    default: ""
  mirrors:
    description: The URLs of Debian mirrors, separated by spaces or commas
    default: ""
  max-size:
    description: The size to which the store is reduced before it is saved
    default: 4G
  cache:
    description: "`true` restores and saves the store, `restore` only restores it, and `false` does neither"
    default: "true"
  version:
    description: The release of store to install. The default is the version that this action belongs to
    default: ""
  url:
    description: The URL of a release archive to install, instead of a release of this action's repository
    default: ""
  sha256:
    description: The SHA-256 checksum of the archive. The default is read from the archive's URL plus `.sha256`
    default: ""

outputs:
  report:
    description: The directory that holds a copy of the report, or nothing if no test has started
    value: ${{ steps.report.outputs.directory }}

runs:
  using: composite
  steps:
    - name: Check the inputs, and choose names
      id: names
      shell: bash
      env:
        CACHE: ${{ inputs.cache }}
        JOB_INDEX: ${{ strategy.job-index }}
        JOB_TOTAL: ${{ strategy.job-total }}
        NAME: ${{ inputs.name }}
        SHARD: ${{ inputs.shard }}
      run: |
        fail() { echo "::error::$*"; exit 1; }
        [ "$RUNNER_OS $RUNNER_ARCH" = "Linux X64" ] || fail "store needs a Linux runner with an x86-64 processor."
        [[ $CACHE =~ ^(true|restore|false)$ ]] || fail "The input 'cache' must be true, restore or false."
        [[ -z $SHARD || $SHARD =~ ^[0-9]+/[0-9]+$ ]] || fail "The input 'shard' must have the form K/N, such as 1/4."

        # The jobs of a matrix all have the same ID.
        if [ "${JOB_TOTAL:-1}" -gt 1 ]; then NAME=${NAME:-$JOB_INDEX}; fi
        name=$GITHUB_JOB${NAME:+-$NAME}${SHARD:+-${SHARD/\//-of-}}
        name=$(printf %s "$name" | tr -c 'A-Za-z0-9._-' _)
        # GitHub never replaces a cache, so each attempt saves under a new key. No name contains a plus
        # sign, so the prefix of one name never matches the keys of a longer name.
        {
          echo "cache-prefix=store+$name+"
          echo "cache-key=store+$name+$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          echo "artifact=report-$name-attempt-$GITHUB_RUN_ATTEMPT"
          echo "store=${STORE_ROOT:-${XDG_DATA_HOME:-$HOME/.local/share}/store}"
          echo "scratch=$(mktemp -d "$RUNNER_TEMP/store.XXXXXX")"
        } >>"$GITHUB_OUTPUT"

    - name: Install store
      id: install
      shell: bash
      env:
        # In a composite action, this expression has a value only under `env`.
        REPOSITORY: ${{ github.action_repository }}
        SCRATCH: ${{ steps.names.outputs.scratch }}
        SHA256: ${{ inputs.sha256 }}
        URL: ${{ inputs.url }}
        VERSION: ${{ inputs.version }}
      run: |
        fail() { echo "::error::$*"; exit 1; }
        download() { curl --fail --silent --show-error --location --retry 5 --output "$SCRATCH/$2" --url "$1"; }

        # The action's own Cargo.toml has the version whether `uses` names a tag, a branch or a commit.
        version=${VERSION:-$(sed -n 's/^version = "\(.*\)"$/\1/p' "$GITHUB_ACTION_PATH/Cargo.toml")}
        version=${version#v}
        if [ -z "$URL$SHA256" ] && [ "$(store --version 2>/dev/null)" = "store $version" ]; then
          echo "store $version is already installed."
          exit
        fi
        [ -n "$URL$REPOSITORY" ] || fail "A local copy of this action has no releases. Set the input 'url'."
        url=${URL:-$GITHUB_SERVER_URL/$REPOSITORY/releases/download/v$version/store-$version-x86_64-linux.tar.gz}

        download "$url" archive || fail "Cannot download $url. Set the input 'version' or 'url' to a public release."
        if [ -z "$SHA256" ]; then
          download "$url.sha256" checksum || fail "Cannot download $url.sha256. Set the input 'sha256'."
          SHA256=$(cat "$SCRATCH/checksum")
        fi
        expected=$(grep -Eiom1 '[0-9a-f]{64}' <<<"$SHA256") || fail "The checksum is not 64 hexadecimal digits."
        actual=$(sha256sum <"$SCRATCH/archive" | cut -d' ' -f1)
        [ "$actual" = "${expected,,}" ] || fail "The checksum of $url is $actual, but it should be $expected."

        mkdir -p "$RUNNER_TEMP/store"
        tar -xzf "$SCRATCH/archive" -C "$RUNNER_TEMP/store" --strip-components 1
        echo "$RUNNER_TEMP/store/bin" >>"$GITHUB_PATH"
        echo "downloaded=true" >>"$GITHUB_OUTPUT"

    - name: Allow user namespaces and KVM
      shell: bash
      env:
        DOWNLOADED: ${{ steps.install.outputs.downloaded }}
      run: |
        if [ -n "$DOWNLOADED" ] && [ "$(sysctl -n kernel.apparmor_restrict_unprivileged_userns 2>/dev/null)" = 1 ]; then
          store doctor --apparmor-profile | sudo -n apparmor_parser --replace --skip-cache ||
            echo "::warning::Cannot load the AppArmor profile of store. Install the .deb of store on this runner."
        fi
        # GitHub discards its own runners after the job. On other runners, the owner decides who may use KVM.
        if [ "$RUNNER_ENVIRONMENT" = github-hosted ] && [ -e /dev/kvm ] && [ ! -w /dev/kvm ]; then
          sudo -n chmod a+rw /dev/kvm || echo "::warning::Cannot get access to KVM, so the machines are emulated."
        fi

    - name: Restore the store
      if: inputs.cache != 'false'
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.names.outputs.store }}
        key: ${{ steps.names.outputs.cache-key }}
        restore-keys: ${{ steps.names.outputs.cache-prefix }}

    - name: Run the tests
      id: tests
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        CACHE: ${{ inputs.cache }}
        CACHED_STORE: ${{ steps.names.outputs.store }}
        MIRRORS: ${{ inputs.mirrors }}
        SCRATCH: ${{ steps.names.outputs.scratch }}
        SHARD: ${{ inputs.shard }}
      run: |
        echo "started=true" >>"$GITHUB_OUTPUT"
        if [ "$CACHE" != false ]; then export STORE_ROOT=$CACHED_STORE; fi
        if [ -n "$MIRRORS" ]; then export STORE_MIRRORS=$MIRRORS; fi
        arguments=(--locked --out-link "$SCRATCH/result")
        if [ -n "$SHARD" ]; then arguments+=(--shard "$SHARD"); fi
        while read -r line; do
          if [ -n "$line" ]; then arguments+=("$line"); fi
        done <<<"${ARGUMENTS//$'\r'/}"
        # With `exec`, store gets the signal when the job is cancelled, and can still write its report.
        exec store vm "${arguments[@]}"

    - name: Copy the report out of the store
      id: report
      if: always() && steps.tests.outputs.started == 'true'
      shell: bash
      env:
        SCRATCH: ${{ steps.names.outputs.scratch }}
      run: |
        cd "$SCRATCH"
        # There is no report if the run has ended before any test started.
        if [ ! -e result ]; then exit; fi
        cp -RL --no-preserve=mode result report
        echo "directory=$SCRATCH/report" >>"$GITHUB_OUTPUT"
        # GitHub refuses an artifact if a path in it has a character such as a colon, as a case's name may.
        mkdir artifact
        tar -czf artifact/report.tar.gz report
        cp report/junit.xml report/report.json artifact

    - name: Upload the report
      if: always() && steps.report.outputs.directory != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ steps.names.outputs.artifact }}
        path: ${{ steps.names.outputs.scratch }}/artifact

    - name: Reduce the store
      if: always() && steps.tests.outputs.started == 'true' && inputs.cache == 'true'
      shell: bash
      env:
        MAX_SIZE: ${{ inputs.max-size }}
        STORE_ROOT: ${{ steps.names.outputs.store }}
      run: |
        store gc --max-size="$MAX_SIZE" || echo "::warning::Cannot reduce the store, so it is saved as it is."

    - name: Save the store
      if: always() && steps.tests.outputs.started == 'true' && inputs.cache == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.names.outputs.store }}
        key: ${{ steps.names.outputs.cache-key }}
