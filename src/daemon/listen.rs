//! Listening for probes and metrics.

use std::{fmt, io, str::FromStr};

use axum::Router;
use tokio::net::TcpListener;

/// An address as Go writes it: `host:port`, `:port` for every interface, or `0` for none.
#[derive(Clone, Debug, PartialEq)]
pub enum ListenAddress {
    Off,
    Everywhere(u16),
    On(String, u16),
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text == "0" || text.is_empty() {
            return Ok(Self::Off);
        }
        match text.rsplit_once(':').map(|(host, port)| (host.trim_matches(['[', ']']), port.parse())) {
            Some(("", Ok(port))) => Ok(Self::Everywhere(port)),
            Some((host, Ok(port))) => Ok(Self::On(host.into(), port)),
            _ => Err("write host:port, :port for every interface, or 0 for none"),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Off => write!(formatter, "0"),
            Self::Everywhere(port) => write!(formatter, ":{port}"),
            Self::On(host, port) => write!(formatter, "{host}:{port}"),
        }
    }
}

impl ListenAddress {
    pub async fn bind(&self) -> io::Result<Option<TcpListener>> {
        let listener = match self {
            Self::Off => return Ok(None),
            Self::On(host, port) => TcpListener::bind((host.as_str(), *port)).await,
            Self::Everywhere(port) => match TcpListener::bind(("::", *port)).await {
                // The machine may have no IPv6.
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => TcpListener::bind(("0.0.0.0", *port)).await,
                bound => bound,
            },
        };
        listener.map(Some)
    }

    /// Serves `routes` until the process ends.
    pub async fn serve(&self, routes: Router) -> io::Result<()> {
        if let Some(listener) = self.bind().await? {
            tokio::spawn(axum::serve(listener, routes).into_future());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    #[test]
    fn addresses_as_go_writes_them() {
        assert_eq!(":8080".parse(), Ok(ListenAddress::Everywhere(8080)));
        assert_eq!("[::1]:80".parse(), Ok(ListenAddress::On("::1".into(), 80)));
        assert_eq!("0".parse(), Ok(ListenAddress::Off));
        assert!("8080".parse::<ListenAddress>().is_err() && ":99999".parse::<ListenAddress>().is_err());
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_address_with_a_port_has_a_colon(text in damaged(&[":8080", "[::1]:80", "0"])) {
            proptest::prop_assert!(matches!(text.parse(), Ok(ListenAddress::Off) | Err(_)) || text.contains(':'));
        }
    }
}
