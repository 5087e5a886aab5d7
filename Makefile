.PHONY: demo test lint packages

# Most tests wait on a real API server, so more run at once than there are cores.
TEST_THREADS ?= 4

demo: packages
	cargo build --locked --workspace
	cargo run --locked --quiet --package hookway-e2e --bin demo

test: packages
	cargo test --locked --workspace --no-fail-fast -- --test-threads $(TEST_THREADS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run e2e/*.sh

packages:
	@e2e/install-packages.sh
