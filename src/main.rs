//! The entry point. The program itself is in `lib.rs`.
//!
//! Link-time optimisation runs at the optimisation level of the last crate. With nothing else in this one,
//! `make static` can link for speed while the code for start-up and the subcommands is compiled for size.

fn main() -> std::process::ExitCode {
    hookway::main()
}
