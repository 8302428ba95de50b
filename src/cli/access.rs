//! `ohm token`, `ohm login`, `ohm whoami` and `ohm audit`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use ohm_cellstate::Invalid;
use reqwest::Method;

use super::client::Client;
use super::output::{Output, note, or_dash, plain, table};
use crate::api::{
    AuditEntry, AuditQuery, Identity, IssuedToken, Lifetime, Role, TokenId, TokenRequest, TokenState,
    TokenView,
};
use crate::flags::one_of;
use crate::home::{self, Access, Endpoint, Home, SERVER_VARIABLE, TOKEN_VARIABLE};

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it; the server keeps only a hash
    Create {
        /// Whose it is: a user, whose tasks run as the Unix account of that name, or an outside scheduler
        name: String,
        #[arg(long, default_value = "user", value_parser = one_of::<Role>())]
        role: Role,
        /// A duration, or `never` [default: 90d, and never for agents and schedulers]
        #[arg(long, value_name = "DURATION")]
        expires: Option<Lifetime>,
        /// Write it to a new file with the server's address and certificate, for `ohm login` or `--join-file`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// List tokens
    List,
    /// Revoke tokens, and end their sessions, streams and agents' links
    Revoke {
        /// A token's id, or a name for all the tokens that have it
        #[arg(value_name = "ID|NAME", required = true)]
        tokens: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct LoginArgs {
    /// A file from `ohm token create --out`; or the server's address, with the token on standard input or in OHM_TOKEN
    #[arg(value_name = "FILE|URL")]
    server: String,
    /// The server's certificate or its authority's, in PEM [default: the file's, or the system's authorities]
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
}

fn when(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn until(expires: Option<Timestamp>) -> String {
    expires.map_or_else(|| "never expires".into(), |time| format!("expires {}", when(time)))
}

fn describe(TokenView { id, name, role, .. }: &TokenView) -> String {
    plain(format_args!("token {id} of {name} ({role})"))
}

pub async fn token(client: &Client, command: TokenCommand, output: Output) -> Result<()> {
    match command {
        TokenCommand::Create { name, role, expires, out } => {
            create(client, TokenRequest { name: name.into(), role, expires }, out.as_deref(), output).await
        }
        TokenCommand::List => output.print(&client.get::<Vec<TokenView>>(&["tokens"]).await?, |tokens| {
            let row = |token: &TokenView| {
                [
                    token.id.to_string(),
                    token.name.to_string(),
                    token.role.to_string(),
                    token.state.to_string(),
                    when(token.created),
                    token.expires.map_or_else(|| "never".into(), when),
                    or_dash(token.file.as_ref()),
                ]
            };
            table([">ID", "NAME", "ROLE", "STATE", "CREATED", "EXPIRES", "FILE"], tokens.iter().map(row))
        }),
        TokenCommand::Revoke { tokens } => revoke(client, &tokens, output).await,
    }
}

async fn create(client: &Client, request: TokenRequest, out: Option<&Path>, output: Output) -> Result<()> {
    // Before the token exists, since it cannot be had again.
    let file = out.map(home::NewFile::create).transpose()?;
    let issued: IssuedToken = client.json(client.request(Method::POST, &["tokens"])?.json(&request)).await?;
    let summary = format!("{}, which {}", describe(&issued.view), until(issued.view.expires));
    match file.zip(out) {
        Some((file, path)) => {
            let access = Endpoint { url: issued.url, certificate: issued.certificate }.with(issued.token);
            file.keep(&serde_json::to_vec(&access)?)?;
            output.print(&issued.view, |_| format!("{} holds {summary}", plain(path.display())))
        }
        None => {
            note(format_args!("ohm: created {summary}; it is shown only this once"));
            output.print(&issued, |issued| issued.token.clone())
        }
    }
}

async fn revoke(client: &Client, wanted: &[String], output: Output) -> Result<()> {
    let (all, mut chosen): (Vec<TokenView>, Vec<_>) = (client.get(&["tokens"]).await?, Vec::new());
    for text in wanted {
        let is_meant = |token: &&TokenView| match text.parse() {
            Ok(id) => token.id == TokenId(id),
            Err(_) => *token.name == **text && token.state == TokenState::Valid,
        };
        ensure!(
            all.iter().any(|token| is_meant(&token)),
            "there is no token {text:?} to revoke; see `ohm token list`"
        );
        chosen.extend(all.iter().filter(is_meant).map(|token| token.id));
    }
    // The caller's own comes last, or the rest would be refused.
    let own = client.get::<Identity>(&["whoami"]).await?.token_id;
    chosen.sort_unstable_by_key(|id| (*id == own, *id));
    chosen.dedup();
    let mut revoked: Vec<TokenView> = Vec::new();
    for id in chosen {
        revoked.push(client.json(client.request(Method::DELETE, &["tokens", &id.to_string()])?).await?);
    }
    output.print_each(&revoked, |token| {
        let renewed = token.file.as_ref().map(|file| format!("; {} has a new one", plain(file)));
        format!("revoked {}{}", describe(token), renewed.unwrap_or_default())
    })
}

pub async fn login(args: LoginArgs, output: Output) -> Result<()> {
    let home = Home::from_environment()?;
    if home.server_dir().exists() {
        bail!(Invalid::new(
            home.dir().display(),
            "holds a server, whose access.json this would replace; set OHM_DIR to another directory"
        ));
    }
    let mut access = match args.server.contains("://") {
        true => Endpoint { url: args.server, certificate: None }.with(ask_for_token()?),
        false => Access::read(args.server.as_ref())?.ok_or_else(|| {
            Invalid::new(&args.server, "is neither a file nor an address such as https://ohm.example:7460")
        })?,
    };
    if let Some(file) = &args.certificate {
        access.certificate = Some(home::read_certificate(file)?);
    }
    let identity: Identity = Client::new(access.clone(), None)?.get(&["whoami"]).await?;
    home::create_private_dir(home.dir())?;
    access.write(&home.access_file())?;
    if std::env::var_os(SERVER_VARIABLE).is_some() {
        note(format_args!("ohm: {SERVER_VARIABLE} is set, and overrides this"));
    }
    output.print(&identity, |identity| {
        plain(format_args!("logged in to {} as {}", access.url, introduce(identity)))
    })
}

/// Never from the command line, which every user of the machine can read.
fn ask_for_token() -> Result<String> {
    let token = match std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()) {
        Some(token) => token,
        None if std::io::stdin().is_terminal() => {
            let terminal = console::Term::stderr();
            terminal.write_str("Token: ")?;
            terminal.read_secure_line()?
        }
        None => {
            std::io::stdin().lines().next().transpose().context("cannot read the token")?.unwrap_or_default()
        }
    };
    match token.trim_start_matches('\u{feff}').trim() {
        "" => bail!(Invalid::new(
            "the token",
            format_args!("is missing; give it on standard input, or in {TOKEN_VARIABLE}")
        )),
        token => Ok(token.into()),
    }
}

fn introduce(Identity { name, role, groups, expires, .. }: &Identity) -> String {
    let groups = if groups.is_empty() { String::new() } else { format!(", in @{}", groups.join(", @")) };
    format!("{name} ({role}{groups}); the token {}", until(*expires))
}

pub async fn whoami(client: &Client, output: Output) -> Result<()> {
    output.print(&client.get(&["whoami"]).await?, |identity| plain(introduce(identity)))
}

pub async fn audit(client: &Client, query: AuditQuery, output: Output) -> Result<()> {
    let mut entries: Vec<AuditEntry> =
        client.json(client.request(Method::GET, &["audit"])?.query(&query)).await?;
    entries.reverse();
    let row = |entry: &AuditEntry| {
        [
            entry.number.to_string(),
            when(entry.time),
            entry.user.to_string(),
            entry.token.to_string(),
            entry.address.to_string(),
            entry.action.to_string(),
            entry.subject.clone(),
        ]
    };
    output.print(&entries, |entries| {
        table([">NUMBER", "TIME", "USER", ">TOKEN", "FROM", "ACTION", "SUBJECT"], entries.iter().map(row))
    })
}
