//! One entry of `gateway.allow_urls`.

use percent_encoding::percent_decode_str;
use reqwest::Url;

#[derive(Clone)]
pub enum UrlRule {
    Any,
    /// The host may be `*`, or begin with `*.`.
    Under(Url),
}

impl UrlRule {
    pub fn parse(text: &str) -> Option<Self> {
        if text.trim() == "*" {
            return Some(Self::Any);
        }
        // A path stands for all under it, with or without a star.
        let text = text.trim().strip_suffix("/*").filter(|rest| !rest.ends_with('/')).unwrap_or(text);
        let url = Url::parse(text).ok().filter(is_http)?;
        let host = url.host_str()?;
        let is_plain = (host == "*" || !host.strip_prefix("*.").unwrap_or(host).contains('*'))
            && !url.path().contains('*')
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none();
        is_plain.then_some(Self::Under(url))
    }

    /// A wildcard matches only hosts at public addresses, which the caller must see to.
    pub fn is_wildcard(&self) -> bool {
        match self {
            Self::Any => true,
            Self::Under(rule) => host(rule).starts_with('*'),
        }
    }

    pub fn matches(&self, url: &Url) -> bool {
        let Self::Under(rule) = self else { return is_http(url) };
        let has_host = match host(rule).strip_prefix('*') {
            Some(ending) => host(url).ends_with(ending),
            None => host(url) == host(rule),
        };
        has_host
            && url.scheme() == rule.scheme()
            && url.port_or_known_default() == rule.port_or_known_default()
            && is_under(url.path(), rule.path().trim_end_matches('/'))
    }
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_end_matches('.')
}

/// Parsing has resolved `..`, but some servers also go up at `..%2f` or `..;`.
fn is_under(path: &str, folder: &str) -> bool {
    let Some(rest) = path.strip_prefix(folder) else { return false };
    let goes_up =
        || percent_decode_str(rest).decode_utf8_lossy().split(['/', '\\', ';']).any(|part| part == "..");
    folder.is_empty() || rest.is_empty() || (rest.starts_with('/') && !goes_up())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_compared_after_parsing() {
        for rule in [
            "https://*.example.com/calls/",
            " HTTPS://*.Example.com:443/calls",
            "https://*.example.com/calls/*",
        ] {
            let matches = |url: &str| UrlRule::parse(rule).unwrap().matches(&url.parse().unwrap());
            for url in [
                "https://a.example.com/calls/1.wav?x=/../",
                "https://A.b.EXAMPLE.com.:443/x/../calls/1",
                "https://a.example.com/calls",
            ] {
                assert!(matches(url), "{url}");
            }
            for url in [
                "http://a.example.com/calls/1",
                "https://a.example.com:444/calls/1",
                "https://example.com/calls/1",
                "https://badexample.com/calls/1",
                "https://a.example.com.example.net/calls/1",
                "https://a.example.com@example.net/calls/1",
                "https://example.net\\@a.example.com/calls/1",
                "https://a.example.com/calls-old/1",
                "https://a.example.com/calls/../1",
                "https://a.example.com/calls/%2e%2e/1",
                "https://a.example.com/calls/..%2f1",
                "https://a.example.com/calls/..;/1",
            ] {
                assert!(!matches(url), "{url}");
            }
        }
        assert!(!UrlRule::Any.matches(&"file:///a.wav".parse().unwrap()));
        assert!(UrlRule::parse("https://*").unwrap().matches(&"https://example.net/a".parse().unwrap()));
        for wrong in [
            "example.com",
            "ftp://example.com",
            "https://a*.example.com",
            "https://example.com/?a",
            "https://u@example.com",
        ] {
            assert!(UrlRule::parse(wrong).is_none(), "{wrong}");
        }
    }
}
