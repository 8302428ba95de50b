//! How a call can fail, and how long to wait before the next.

use std::fmt;
use std::time::Duration;

use http::StatusCode;
use kube::core::Status;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A proxy that asks for more must not stop the scheduler for as long.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub enum Failure {
    Rejected {
        code: StatusCode,
        status: Box<Status>,
        retry_after: Duration,
    },
    /// No answer came in time.
    Silent,
    /// The connection failed, or the answer could not be read.
    Broken(String),
}

impl Failure {
    /// The body is a `Status` if the API server wrote it, and anything at all if a proxy did.
    pub fn rejected(code: StatusCode, body: &[u8], retry_after: Duration) -> Self {
        let status = serde_json::from_slice(body).unwrap_or_else(|_| {
            Status::failure(String::from_utf8_lossy(&body[..body.len().min(200)]).trim(), "")
        });
        Self::Rejected { code, status: Box::new(status), retry_after }
    }

    pub fn broken(error: impl Into<anyhow::Error>) -> Self {
        // The client's errors each repeat their cause.
        Self::Broken(error.into().root_cause().to_string())
    }

    pub fn code(&self) -> Option<StatusCode> {
        match self {
            Self::Rejected { code, .. } => Some(*code),
            Self::Silent | Self::Broken(_) => None,
        }
    }

    pub fn is(&self, code: StatusCode) -> bool {
        self.code() == Some(code)
    }

    /// The API server's own word that the object is not there, which a proxy's 404 is not.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Rejected { status, .. } if status.reason == "NotFound")
    }

    pub fn has_cause(&self, reason: &str) -> bool {
        let Self::Rejected { status, .. } = self else { return false };
        status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == reason)
    }

    /// The request may have been carried out, or may yet be.
    pub fn leaves_doubt(&self) -> bool {
        self.code().is_none_or(|code| code.is_server_error() || code == StatusCode::REQUEST_TIMEOUT)
    }

    /// Not carried out, and waiting is not likely to change that.
    pub fn is_refusal(&self) -> bool {
        !self.leaves_doubt() && !self.is(StatusCode::TOO_MANY_REQUESTS) && !self.is(StatusCode::CONFLICT)
    }

    /// `earlier` counts the failures in a row before this one.
    pub fn pause(&self, earlier: u32) -> Duration {
        let asked = match self {
            Self::Rejected { retry_after, .. } => LONGEST_RETRY_AFTER.min(*retry_after),
            Self::Silent | Self::Broken(_) => Duration::ZERO,
        };
        jittered(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_PAUSE).max(asked))
    }
}

/// Up to a quarter longer, so that those who failed together do not return together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(rand::random_range(1.0..1.25))
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected { code, status, .. } => write!(f, "{code}: {}", status.message),
            Self::Silent => f.write_str("no answer came in time"),
            Self::Broken(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(code: u16, body: &str, retry_after_s: u64) -> Failure {
        Failure::rejected(code.try_into().unwrap(), body.as_bytes(), Duration::from_secs(retry_after_s))
    }

    #[test]
    fn a_proxy_cannot_say_that_a_pod_is_gone() {
        assert!(answer(404, r#"{"kind":"Status","reason":"NotFound","code":404}"#, 0).is_missing());
        let page = answer(404, "<html>no route</html>\n", 0);
        assert!(!page.is_missing());
        assert_eq!(page.to_string(), "404 Not Found: <html>no route</html>");
    }

    #[test]
    fn pauses_grow_to_a_limit_and_honour_retry_after() {
        let within = |pause: Duration, least: Duration| (least..=least.mul_f64(1.25)).contains(&pause);
        assert!(within(answer(500, "", 0).pause(1), FIRST_PAUSE * 2));
        assert!(within(answer(500, "", 0).pause(u32::MAX), LONGEST_PAUSE));
        assert!(within(answer(429, "", 8).pause(0), Duration::from_secs(8)));
        assert!(within(answer(503, "", u64::MAX).pause(0), LONGEST_RETRY_AFTER));
    }
}
