//! One repository on the hub, over HTTP.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::blocking::{Client, Response};
use reqwest::header::RANGE;
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use crate::environment::{path_variable, variable};

const MAX_REDIRECTS: usize = 10;
/// Seconds before each retry, unless the hub names a delay.
const BACKOFF_S: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub's rate limits are counted over five minutes.
const MAX_WAIT_S: u64 = 310;

/// Whether `name` has the form `owner/repository`.
pub fn is_id(name: &str) -> bool {
    name.split('/').count() == 2 && name.split('/').all(is_plain) && !name.ends_with(".bin")
}

/// Whether `part` is safe as one part of a path and of a URL.
pub fn is_plain(part: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

pub fn hub_endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into())
}

pub struct Repository {
    id: String,
    endpoint: Url,
    token: Option<String>,
    /// What a user can do about a refusal, with its punctuation.
    advice: &'static str,
    client: Client,
}

/// A file in a repository.
pub struct RemoteFile {
    pub url: Url,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

impl Repository {
    pub fn new(id: &str, home: &Path) -> Result<Self> {
        let token_file = path_variable("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        let token = token.or_else(|| std::fs::read_to_string(token_file).ok());
        Ok(Self {
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            advice: "; if you gave the name, check it, and set HF_TOKEN for a private model",
            ..Self::public(&hub_endpoint(), id).context("HF_ENDPOINT cannot be used")?
        })
    }

    pub fn public(endpoint: &str, id: &str) -> Result<Self> {
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        // The timeout applies to each read, and not to the whole of a file.
        let timeout = Duration::from_secs(timeout.unwrap_or(30).into());
        let endpoint = format!("{}/", endpoint.trim_end_matches('/'));
        Ok(Self {
            id: id.to_owned(),
            endpoint: endpoint.parse().context("the endpoint is no URL")?,
            token: None,
            advice: "",
            client: crate::https::blocking_client(|builder| {
                builder.redirect(Policy::none()).timeout(timeout)
            })?,
        })
    }

    pub fn url(&self, path: &str) -> Result<Url> {
        Ok(self.endpoint.join(path)?)
    }

    /// The hub's address, for messages.
    pub fn host(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    /// `None` if there is no such file.
    pub fn look_up(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>> {
        let url = self.url(&format!("{}/resolve/{}/{name}", self.id, revision.replace('/', "%2F")))?;
        // A large file redirects to a store that knows nothing of commits, and the redirect describes it.
        let mut commit = None;
        let response = self.follow(Method::HEAD, url.clone(), 0, |response, next| {
            commit = header(response, "x-repo-commit").map(str::to_owned).or(commit.take());
            commit.is_none() || (self.is_own(next) && header(response, "x-linked-size").is_none())
        })?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let response = self.checked(response)?;
        let header = |name: &str| header(&response, name);
        let etag = header("x-linked-etag").or(header("etag"));
        let size =
            header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        let plain = |text: Option<&str>| text.filter(|text| is_plain(text)).map(str::to_owned);
        Ok(Some(RemoteFile {
            commit: plain(header("x-repo-commit").or(commit.as_deref()))
                .context("the answer names no commit; is HF_ENDPOINT right?")?,
            etag: plain(etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')))
                .context("the answer has no ETag; is HF_ENDPOINT right?")?,
            size: size.and_then(|size| size.parse().ok()),
            url,
        }))
    }

    /// The response is the whole file unless its status is 206.
    pub fn get(&self, remote: &RemoteFile, from: u64) -> Result<Response> {
        match self.follow(Method::GET, remote.url.clone(), from, |_, _| true)? {
            response if response.status() == StatusCode::RANGE_NOT_SATISFIABLE && from > 0 => {
                self.get(remote, 0)
            }
            response => self.checked(response),
        }
    }

    /// Follows the redirects for which `should_follow` holds.
    fn follow(
        &self,
        method: Method,
        mut url: Url,
        from: u64,
        mut should_follow: impl FnMut(&Response, &Url) -> bool,
    ) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, from)?;
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            match location.map(|location| url.join(location)).transpose()? {
                Some(next) if should_follow(&response, &next) => url = next,
                _ => return Ok(response),
            }
        }
        bail!("there are too many redirects")
    }

    /// Waits and tries again while the hub is overloaded or failing.
    fn send(&self, method: &Method, url: &Url, from: u64) -> Result<Response> {
        let mut backoff = BACKOFF_S.into_iter();
        loop {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| self.is_own(url)) {
                request = request.bearer_auth(token);
            }
            if from > 0 {
                request = request.header(RANGE, format!("bytes={from}-"));
            }
            // A store's URL is signed, and is as good as a token.
            let response = request.send().map_err(reqwest::Error::without_url)?;
            let status = response.status();
            let is_transient = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
            let Some(usual) = backoff.next().filter(|_| is_transient) else { return Ok(response) };
            let seconds = retry_after(&response).map_or(usual, |asked| asked.min(MAX_WAIT_S));
            tracing::warn!(%status, seconds, "the hub did not serve a request; trying again");
            // Replicas that were refused together should not come back together.
            std::thread::sleep(Duration::from_millis(seconds * 1000 + fastrand::u64(..250)));
        }
    }

    fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    fn checked(&self, response: Response) -> Result<Response> {
        match (response.status(), header(&response, "x-error-code")) {
            (status, _) if status.is_success() || status.is_redirection() => Ok(response),
            (_, Some("GatedRepo")) => bail!(
                "the model is gated; accept its terms at {}/{}, and set HF_TOKEN to a token of that account",
                self.host(),
                self.id
            ),
            (status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _) => {
                bail!("access was refused ({status}){}", self.advice)
            }
            (status, _) => bail!("the hub answered {status}"),
        }
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// In seconds, from `Retry-After: 55` or `RateLimit: "api";r=0;t=55`.
fn retry_after(response: &Response) -> Option<u64> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let reset = limit.and_then(|limit| limit.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    header(response, "retry-after").or(reset)?.trim().parse().ok()
}
