//! Names the remedy for a kubeconfig whose `server` lacks https://.
//!
//! An API server answers some plain requests with an HTTP/1.0 status of 400, and resets the connection after all of
//! them. So the explanation in its answer's body seldom arrives.

use http::{Response, StatusCode, Version};
use tower::BoxError;

use super::causes;

const USE_HTTPS: &str = "the request was plain HTTP. For an API server, start the kubeconfig's `server` with https://";

type Outcome<B> = Result<Response<B>, BoxError>;

/// What to pass the outcome of each request through. With https it changes nothing.
pub fn explainer<B>(config: &kube::Config) -> fn(Outcome<B>) -> Outcome<B> {
    if config.cluster_url.scheme_str() == Some("http") { explain } else { std::convert::identity }
}

fn explain<B>(outcome: Outcome<B>) -> Outcome<B> {
    match outcome {
        Ok(answer) if (answer.version(), answer.status()) == (Version::HTTP_10, StatusCode::BAD_REQUEST) => {
            Err(USE_HTTPS.into())
        }
        Ok(answer) => Ok(answer),
        Err(error) => Err(format!("{}; {USE_HTTPS}", causes(&*error).last().unwrap_or(&*error)).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_needs_no_body() {
        let answer = |version, status| Ok(Response::builder().version(version).status(status).body(()).unwrap());
        for (outcome, expected) in [
            (answer(Version::HTTP_10, 400), Some(USE_HTTPS.to_owned())),
            (Err("reset".into()), Some(format!("reset; {USE_HTTPS}"))),
            // As from `kubectl proxy`.
            (answer(Version::HTTP_11, 400), None),
            (answer(Version::HTTP_10, 200), None),
        ] {
            assert_eq!(explain(outcome).err().map(|error| error.to_string()), expected);
        }
    }
}
