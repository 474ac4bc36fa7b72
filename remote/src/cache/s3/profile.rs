//! Finds the credentials, the region and the endpoint for S3 where AWS's own tools look for them: in
//! environment variables, in `~/.aws/credentials` and in `~/.aws/config`.

use std::env;
use std::path::PathBuf;

use ini::{Ini, ParseOption};
use store_core::{Error, Result, files};

pub(super) struct AwsProfile {
    pub credentials: Option<AwsCredentials>,
    pub region: Option<String>,
    pub endpoint: Option<String>,
}

pub(super) struct AwsCredentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

impl AwsProfile {
    /// `url_profile` is the profile that the cache's URL names. If there is such a profile, credentials in
    /// environment variables are ignored. Otherwise the variables take precedence over the files.
    pub(super) fn find(url_profile: Option<&str>) -> Result<Self> {
        let chosen_profile = url_profile.map(str::to_owned).or_else(|| variable("AWS_PROFILE"));
        let name = chosen_profile.as_deref().unwrap_or("default");
        let credentials_file = read_ini_file("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let config_file = read_ini_file("AWS_CONFIG_FILE", "config")?;
        // In the config file, only the default profile may be written without the word `profile`.
        let sections = [
            credentials_file.section(Some(name)),
            config_file.section(Some(format!("profile {name}"))),
            if name == "default" { config_file.section(Some(name)) } else { None },
        ];
        let from_files = |key: &str| {
            sections.iter().flatten().find_map(|section| section.get(key)).map(str::to_owned)
        };

        let mut credentials = None;
        if url_profile.is_none() {
            credentials = AwsCredentials::read(&|key| variable(&key.to_uppercase()))?;
        }
        if credentials.is_none() {
            credentials = AwsCredentials::read(&from_files)?;
        }
        if chosen_profile.is_some() && credentials.is_none() {
            return Err(Error::input(format!(
                "the AWS profile '{name}' is missing, or has no keys"
            ))
            .hint(
                "`aws configure export-credentials --format env` prints the keys of a role or a login",
            ));
        }
        let setting = |variables: [&str; 2], key| {
            variables.into_iter().find_map(variable).or_else(|| from_files(key))
        };
        Ok(Self {
            credentials,
            region: setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region"),
            endpoint: setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url"),
        })
    }
}

impl AwsCredentials {
    /// Reads credentials through `lookup`, which returns the value for a key such as `aws_access_key_id`.
    fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let value = |key| lookup(key).map(|value| value.trim().to_owned());
        let access_key_id = value("aws_access_key_id");
        let session_token = value("aws_session_token");
        // These two are sent in HTTP headers.
        for text in [&access_key_id, &session_token].into_iter().flatten() {
            if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::input("the AWS credentials contain an invalid character"));
            }
        }
        match (access_key_id, value("aws_secret_access_key")) {
            (Some(access_key_id), Some(secret_access_key)) => {
                Ok(Some(Self { access_key_id, secret_access_key, session_token }))
            }
            (None, None) => Ok(None),
            _ => Err(Error::input("the AWS credentials need both an access key ID and a secret")),
        }
    }
}

/// Reads the file that `path_variable` names, or else `~/.aws/DEFAULT_NAME`. A missing file counts as empty.
fn read_ini_file(path_variable: &str, default_name: &str) -> Result<Ini> {
    let default_file = || Some(env::home_dir()?.join(".aws").join(default_name));
    let file = variable(path_variable).map(PathBuf::from).or_else(default_file);
    let Some(file) = file.filter(|file| file.exists()) else { return Ok(Ini::new()) };
    let bytes = files::read_optional(&file)?.unwrap_or_default();
    let options =
        ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    // The parser's own error is dropped, because its message may quote a secret.
    Ini::load_from_str_opt(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}'), options)
        .map_err(|cause| {
            Error::input(format!("{}:{}: it is not an INI file", file.display(), cause.line))
        })
}

/// Returns the value of an environment variable. An empty variable counts as not set.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
