//! The only way in which the gateway calls out, and only to what `gateway.allow_urls` names.
//!
//! A name is resolved once, for the connection itself, so it cannot lead elsewhere after it was checked. No proxy is used,
//! since that would resolve the name by itself.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::LOCATION;
use reqwest::{Client, Method, RequestBuilder, Response, Url, redirect};
use whisperq_hub::https;

use crate::settings::UrlRule;

const MAX_REDIRECTS: usize = 5;
const MAX_URL_BYTES: usize = 8192;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// IANA's ranges that do not lead to the public internet. In IPv6 that is all outside 2000::/3, and some tunnels within it.
const NOT_PUBLIC: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
    192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16";

pub struct Urls {
    rules: Vec<UrlRule>,
    /// For hosts that a rule names in full, and for those that a wildcard matches.
    named: Client,
    public: Client,
}

/// No message has any part of a URL but its origin, since the rest may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum UrlFault {
    #[error("{0}")]
    NotAllowed(String),
    #[error("{0}")]
    Failed(String),
}

struct SystemResolver;
struct PublicOnly(Arc<dyn Resolve>);

impl Urls {
    pub fn new(rules: &[UrlRule]) -> reqwest::Result<Self> {
        Self::with_resolver(rules, Arc::new(SystemResolver))
    }

    fn with_resolver(rules: &[UrlRule], resolver: Arc<dyn Resolve>) -> reqwest::Result<Self> {
        let client = |resolver: Arc<dyn Resolve>| {
            https::client(|builder| {
                let builder = builder.dns_resolver(resolver.clone()).no_proxy();
                builder.redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT).build()
            })
        };
        Ok(Self {
            rules: rules.into(),
            named: client(resolver.clone())?,
            public: client(Arc::new(PublicOnly(resolver)))?,
        })
    }

    pub fn check(&self, url: &str) -> Result<Url, UrlFault> {
        let wrong = || {
            UrlFault::NotAllowed(format!("it must be an http or https URL of up to {MAX_URL_BYTES} bytes"))
        };
        let url = Url::parse(url).ok().filter(|url| url.as_str().len() <= MAX_URL_BYTES).ok_or_else(wrong)?;
        self.client_for(&url).map(|_| url)
    }

    fn client_for(&self, url: &Url) -> Result<&Client, UrlFault> {
        let rule = self.rules.iter().filter(|rule| rule.matches(url)).min_by_key(|rule| rule.is_wildcard());
        let address = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
        match rule {
            Some(rule) if !rule.is_wildcard() => Ok(&self.named),
            Some(_) if address.is_none_or(is_public) => Ok(&self.public),
            Some(_) => Err(not_public()),
            None => Err(UrlFault::NotAllowed("it is not under gateway.allow_urls".into())),
        }
    }

    /// Follows redirects that are allowed and keep the method. Any other status than 2xx is a fault.
    pub async fn send(
        &self,
        method: Method,
        mut url: Url,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, UrlFault> {
        let mut client = self.client_for(&url)?;
        for _ in 0..=MAX_REDIRECTS {
            let response =
                complete(client.request(method.clone(), url.clone())).send().await.map_err(failure)?;
            let status = response.status();
            let goes_on = matches!((status.as_u16(), &method), (307 | 308, _) | (301..=303, &Method::GET));
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|location| url.join(str::from_utf8(location.as_bytes()).ok()?).ok());
            match location.filter(|_| goes_on) {
                Some(next) => url = next,
                None if status.is_success() => return Ok(response),
                None => return Err(UrlFault::Failed(format!("its server answered {status}"))),
            }
            let redirected =
                |fault| UrlFault::NotAllowed(format!("it redirects to another URL, and {fault}"));
            client = self.client_for(&url).map_err(redirected)?;
        }
        Err(UrlFault::Failed(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}

pub fn failure(error: reqwest::Error) -> UrlFault {
    let error = anyhow::Error::from(error.without_url());
    match error.root_cause() {
        cause if cause.is::<UrlFault>() => not_public(),
        cause => UrlFault::Failed(cause.to_string()),
    }
}

fn not_public() -> UrlFault {
    UrlFault::NotAllowed("it leads to an address that is not public, so gateway.allow_urls must name its host without a wildcard".into())
}

fn is_public(address: IpAddr) -> bool {
    static RANGES: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| NOT_PUBLIC.split_whitespace().flat_map(str::parse).collect());
    let address = match address.to_canonical() {
        // On a network with only IPv6, NAT64 stands for all of IPv4.
        IpAddr::V6(v6) if v6.segments().starts_with(&[0x64, 0xff9b, 0, 0, 0, 0]) => {
            Ipv4Addr::from(v6.to_bits() as u32).into()
        }
        address => address,
    };
    !RANGES.iter().any(|range| range.contains(&address))
}

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let host = name.as_str().to_owned();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        let resolving = self.0.resolve(name);
        Box::pin(async move {
            let public: Vec<SocketAddr> =
                resolving.await?.filter(|address| is_public(address.ip())).collect();
            if public.is_empty() {
                Err(not_public().into())
            } else {
                Ok(Box::new(public.into_iter()) as Addrs)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use axum::response::Redirect;
    use axum::routing::get;

    use super::*;

    struct AllLoopback;

    impl Resolve for AllLoopback {
        fn resolve(&self, _: Name) -> Resolving {
            Box::pin(async { Ok(Box::new([SocketAddr::from(([127, 0, 0, 1], 0))].into_iter()) as Addrs) })
        }
    }

    #[test]
    fn only_public_addresses_are_public_however_they_are_written() {
        let urls = Urls::new(&[UrlRule::Any]).unwrap();
        let private = "127.1 2130706433 0x7f.0.0.1 0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.0.9 100.64.0.1 224.0.0.1 \
            255.255.255.255 [::] [::1] [::ffff:10.0.0.1] [::10.0.0.1] [64:ff9b::10.0.0.1] [fe80::1] [fd00::1] [2002:a00:1::]";
        for host in private.split_whitespace() {
            assert!(urls.check(&format!("http://{host}/")).is_err(), "{host}");
        }
        for host in ["172.32.0.1", "[2600::1]", "[64:ff9b::172.32.0.1]", "example.com"] {
            assert!(urls.check(&format!("http://{host}/")).is_ok(), "{host}");
        }
        assert!(NOT_PUBLIC.split_whitespace().all(|range| range.parse::<IpNet>().is_ok()));
    }

    #[tokio::test]
    async fn a_wildcard_never_connects_to_a_private_address_even_after_a_redirect() {
        static SERVED: AtomicUsize = AtomicUsize::new(0);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let to = |url: String| get(async move || Redirect::temporary(&url));
        let routes = axum::Router::new()
            .route("/file", get(async || SERVED.fetch_add(1, Ordering::Relaxed).to_string()))
            .route("/same", to("/file".into()))
            .route("/loop", to("/loop".into()))
            .route("/wildcard", to(format!("http://a.wild.test:{port}/file")))
            .route("/unlisted", to(format!("http://127.0.0.1:{port}/file")));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let rules = ["*.wild.test", "named.wild.test"]
            .map(|host| UrlRule::parse(&format!("http://{host}:{port}")).unwrap());
        let urls = Urls::with_resolver(&rules, Arc::new(AllLoopback)).unwrap();
        let fetch = async |host: &str, path: &str| {
            let url = format!("http://{host}.wild.test:{port}/{path}?secret").parse().unwrap();
            urls.send(Method::GET, url, |request| request).await.map(drop).map_err(|fault| fault.to_string())
        };
        for (host, path, cause) in [
            ("a", "file", "not public"),
            ("named", "wildcard", "not public"),
            ("named", "unlisted", "not under"),
            ("named", "loop", "5 times"),
        ] {
            let message = fetch(host, path).await.unwrap_err();
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
        assert_eq!(SERVED.load(Ordering::Relaxed), 0);
        assert_eq!(fetch("named", "same").await, Ok(()));
    }
}
