//! The `ohm` program: the server, the agent and its keeper, and the command line.

mod account;
mod agent;
mod api;
mod cli;
mod config;
mod files;
mod flags;
#[cfg(test)]
mod fuzz;
mod home;
mod kube;
mod protocol;
mod server;
mod store;
mod tls;
mod web;
mod yarn;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    #[expect(deprecated, reason = "ring lacks only post-quantum key exchange, and is far lighter to build")]
    rustls::crypto::ring::default_provider().install_default().expect("none is installed yet");
    cli::main()
}
