//! The documents for tokens, signing in, and the audit record.

use std::net::IpAddr;

use jiff::Timestamp;
use ohm_cellstate::{Name, Span};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// What a token is for.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Admin,
    User,
    Viewer,
    Agent,
    /// An outside scheduler, of the token's name.
    Scheduler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct TokenId(pub i64);

impl std::fmt::Display for TokenId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// How long a new token lasts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Lifetime {
    Endless,
    Lasts(Span),
}

impl std::str::FromStr for Lifetime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Span>() {
            _ if text == "never" => Ok(Self::Endless),
            Ok(span) if span > Span::ZERO => Ok(Self::Lasts(span)),
            Ok(_) => Err("must be more than 0, or `never`".into()),
            Err(error) => Err(format!("{error}; or write `never`")),
        }
    }
}

impl TryFrom<String> for Lifetime {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Lifetime> for String {
    fn from(lifetime: Lifetime) -> Self {
        match lifetime {
            Lifetime::Endless => "never".into(),
            // A span is rounded when it is shown.
            Lifetime::Lasts(span) => format!("{}s", span.as_secs_f64()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    #[schema(value_type = String)]
    pub name: Name,
    pub role: Role,
    /// A duration or `never`. By default a person's lasts 90 days, and a program's for ever.
    #[schema(value_type = Option<String>)]
    pub expires: Option<Lifetime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TokenState {
    Valid,
    Expired,
    Revoked,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenView {
    pub id: TokenId,
    #[schema(value_type = String)]
    pub name: Name,
    pub role: Role,
    pub state: TokenState,
    #[schema(value_type = String)]
    pub created: Timestamp,
    #[schema(value_type = Option<String>)]
    pub expires: Option<Timestamp>,
    /// The server's own file that holds it, if one does.
    pub file: Option<String>,
}

/// The only answer that holds the token. Saved in a file, it serves for `ohm login` and `--join-file`.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    pub url: String,
    pub token: String,
    /// In PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
    #[serde(flatten)]
    pub view: TokenView,
}

/// It can be exchanged once for a browser's session.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    pub ticket: String,
    #[schema(value_type = String)]
    pub expires: Timestamp,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    pub ticket: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Identity {
    pub token_id: TokenId,
    #[schema(value_type = String)]
    pub name: Name,
    pub role: Role,
    #[schema(value_type = Vec<String>)]
    pub groups: Vec<Name>,
    #[schema(value_type = Option<String>)]
    pub expires: Option<Timestamp>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Submit,
    Cancel,
    Retry,
    Scale,
    SignIn,
    /// The caller lacked the right.
    Refused,
    Cordon,
    Drain,
    Resume,
    Remove,
    Reload,
    Backup,
    CreateToken,
    RevokeToken,
}

impl Action {
    /// Whether one who is no admin can cause it. Such entries must not push the others out of the record.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Submit | Self::Cancel | Self::Retry | Self::Scale | Self::SignIn | Self::Refused)
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    /// A later entry has a higher one.
    pub number: i64,
    #[schema(value_type = String)]
    pub time: Timestamp,
    #[schema(value_type = String)]
    pub user: Name,
    pub token: TokenId,
    #[schema(value_type = String)]
    pub address: IpAddr,
    pub action: Action,
    pub subject: String,
}

#[derive(Debug, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    /// Only what this user did
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// Only entries of this kind
    #[arg(long, value_parser = crate::flags::one_of::<Action>())]
    #[param(inline)]
    pub action: Option<Action>,
    /// Only entries older than this one
    #[arg(long, value_name = "NUMBER")]
    pub before: Option<i64>,
    /// At most this many, from the newest [default: 100]
    #[arg(long)]
    pub limit: Option<usize>,
}
