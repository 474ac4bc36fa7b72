//! Credentials, a region and an endpoint, from where AWS's own tools find them on this host.

use std::env;
use std::path::PathBuf;

use ini::{Ini, ParseOption};
use store_core::{Error, Result, files};

pub(super) struct Profile {
    pub credentials: Option<Credentials>,
    pub region: Option<String>,
    pub endpoint: Option<String>,
}

pub(super) struct Credentials {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

impl Profile {
    /// A profile that the URL names goes before the environment's credentials.
    pub(super) fn find(named: Option<&str>) -> Result<Self> {
        let chosen = named.map(str::to_owned).or_else(|| variable("AWS_PROFILE"));
        let name = chosen.as_deref().unwrap_or("default");
        let keys = read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let config = read("AWS_CONFIG_FILE", "config")?;
        let sections = [
            keys.section(Some(name)),
            config.section(Some(format!("profile {name}"))),
            config.section(Some(name)).filter(|_| name == "default"),
        ];
        let setting =
            |key: &str| sections.iter().flatten().find_map(|it| it.get(key)).map(str::to_owned);
        let exported =
            Credentials::of(&|key| variable(&key.to_uppercase()).filter(|_| named.is_none()))?;
        let credentials = exported.map_or_else(|| Credentials::of(&setting), |it| Ok(Some(it)))?;
        if chosen.is_some() && credentials.is_none() {
            return Err(Error::input(format!(
                "the AWS profile '{name}' is missing, or has no keys"
            ))
            .hint(
                "`aws configure export-credentials --format env` gives those of a role or a login",
            ));
        }
        let first =
            |names: [&str; 2], key| names.into_iter().find_map(variable).or_else(|| setting(key));
        Ok(Self {
            credentials,
            region: first(["AWS_REGION", "AWS_DEFAULT_REGION"], "region"),
            endpoint: first(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url"),
        })
    }
}

impl Credentials {
    fn of(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let [id, secret, token] =
            ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
                .map(|key| get(key).map(|value| value.trim().to_owned()));
        // They go into a header.
        if [&id, &token]
            .into_iter()
            .flatten()
            .any(|it| !it.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Error::input("the AWS credentials hold a character that no key has"));
        }
        match (id, secret) {
            (Some(id), Some(secret)) => Ok(Some(Self { id, secret, token })),
            (None, None) => Ok(None),
            _ => Err(Error::input("the AWS credentials need both an access key ID and a secret")),
        }
    }
}

fn read(variable_name: &str, name: &str) -> Result<Ini> {
    let default = || Some(env::home_dir()?.join(".aws").join(name));
    let file = variable(variable_name).map(PathBuf::from).or_else(default).filter(|it| it.exists());
    let Some(file) = file else { return Ok(Ini::new()) };
    let text = files::read_optional(&file)?.unwrap_or_default();
    let options =
        ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    // The parser's own message may quote a secret.
    Ini::load_from_str_opt(String::from_utf8_lossy(&text).trim_start_matches('\u{feff}'), options)
        .map_err(|cause| {
            Error::input(format!("{}:{}: it is not an INI file", file.display(), cause.line))
        })
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
