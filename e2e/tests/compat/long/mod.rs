//! The tests of `make compat` that run other versions' programs: a release's binary, and other distributions' nft.

mod nft;
mod tunnel;
mod upgrade;
