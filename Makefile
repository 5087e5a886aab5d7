.PHONY: demo test compat compat-release fixtures lint soak matrix fuzz flags bench static image dist manifests
.PHONY: test-long test-cargo-install pack check-tag push github-release

# Most tests wait on a real API server, so more run at once than there are cores.
TEST_THREADS ?= 4

demo:
	@e2e/install-packages.sh
	@# With the whole workspace, the dependencies get the same features as for the tests, and are built only once.
	cargo build --locked --workspace --bin hookway --example demo
	$(or $(CARGO_TARGET_DIR),target)/debug/examples/demo

TEST = cargo test --locked --workspace --no-fail-fast -- --test-threads $(TEST_THREADS)
# These need a release's binary. `make compat` and `make fixtures` run them.
NOT_COMPAT = --skip compat::long:: --skip compat::record::
# Each of these takes minutes. `make test-long` runs them.
LONG = from_coredns:: install::kubeadm:: three_hard_way_hosts a_dead_webhook_on_any_one_kind relay::real_pods_go_from_failing
LONG += chart::a_release_does_every_job wait_for_late_role_bindings the_hard_way_guide_goes_on
# These keep both cores busy and have deadlines, so they run one at a time.
ALONE = soak::calls_stay_whole soak::plain_route:: doctor::deadline::

ifeq ($(shell id -u),0)
test:
	@e2e/install-packages.sh faketime haproxy musl openssl prometheus socat strace systemd tinyproxy containers packaging
	$(TEST) --include-ignored $(addprefix --skip ,soak:: matrix::all:: $(LONG) $(ALONE)) $(NOT_COMPAT)
	cargo test --locked --workspace -- --test-threads 1 --ignored $(ALONE)
else
test:
	@e2e/install-packages.sh faketime haproxy musl openssl prometheus strace systemd tinyproxy packaging
	$(TEST)
	@echo "Left out, because they need root or take long:"
	@$(TEST) --list --ignored $(NOT_COMPAT) 2>/dev/null | sed -n 's/\(.*\): test$$/  \1/p'
endif

test-long:
	@e2e/install-packages.sh openssl systemd containers packaging
	$(TEST) --ignored $(LONG)

# This builds all of Hookway's own crates again, so it is not part of `make test`.
test-cargo-install:
	@e2e/install-packages.sh git
	e2e/cargo-install.sh

# docs/reference/compatibility.md says what these check and record.
RELEASE = b101926
COMPAT_CACHE = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hookway/compat
WITH_RELEASE = LAB_COMPAT_CACHE="$(COMPAT_CACHE)" LAB_RELEASE=$(RELEASE)

compat: compat-release
	e2e/compat/nft.sh bullseye "$(COMPAT_CACHE)"
	e2e/compat/nft.sh trixie "$(COMPAT_CACHE)"
	e2e/compat/exports.sh $(RELEASE) "$(COMPAT_CACHE)"
	$(WITH_RELEASE) $(TEST) --include-ignored --skip compat::record:: compat::

fixtures: compat-release
	$(WITH_RELEASE) $(TEST) --ignored compat::record::

compat-release:
	@e2e/install-packages.sh faketime git openssl systemd containers
	e2e/compat/release.sh $(RELEASE) "$(COMPAT_CACHE)"

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run e2e/*.sh e2e/compat/*.sh e2e/tests/*/*.sh deploy/*/*.sh deploy/packaging/package/*.sh
	actionlint .github/workflows/*.yaml
	cargo deny --locked check licenses bans sources

SECONDS = 600
SEED = $(shell date +%s)
FAULT =
RESTARTS = 50
soak:
	@e2e/install-packages.sh openssl systemd containers
	LAB_SOAK_SECONDS=$(SECONDS) LAB_SOAK_SEED=$(SEED) LAB_SOAK_ONLY="$(FAULT)" \
		cargo test --locked --workspace -- --test-threads 1 --ignored --nocapture soak::
	$(if $(FAULT),,LAB_RESTARTS=$(RESTARTS) \
		cargo test --locked --workspace -- --test-threads 1 --nocapture overlapping_restarts)

# One cluster at a time, because the doctor has a fixed time for its tests.
CASE =
matrix:
	@e2e/install-packages.sh faketime openssl socat systemd containers
	LAB_MATRIX_SEED=$(SEED) LAB_MATRIX_ONLY="$(CASE)" \
		cargo test --locked --workspace --no-fail-fast -- --test-threads 1 --ignored --nocapture matrix::all::

# A sanitizer would need nightly Rust, and the code under test has no `unsafe`.
TARGET = connect
fuzz:
	mkdir -p e2e/fuzz/corpus/$(TARGET)
	cargo fuzz run --fuzz-dir e2e/fuzz --sanitizer none --dev $(TARGET) \
		e2e/fuzz/corpus/$(TARGET) e2e/fuzz/seeds/$(TARGET) -- -max_total_time=$(SECONDS)

flags:
	LAB_REWRITE=true cargo test --locked --workspace -- the_flag_reference

# Set these on the command line, as in `make image PROFILE=dev`. Such names mean other things in the environment.
PROFILE = release
DIST = dist
NATIVE := $(if $(filter aarch64,$(shell uname -m)),arm64,amd64)
ARCH = $(NATIVE)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE = localhost/hookway:$(VERSION)
STATIC = target/static/$(PROFILE)
# arm64 needs `rustup target add aarch64-unknown-linux-gnu`, and the package gcc-aarch64-linux-gnu.
CROSS := $(if $(shell command -v aarch64-linux-gnu-gcc >/dev/null && \
	ls -d "$$(rustc --print target-libdir --target aarch64-unknown-linux-gnu)" 2>/dev/null),arm64)
ARCHES = $(NATIVE) $(filter-out $(NATIVE),$(CROSS))

static: static-$(ARCH)

# No such file is ever made, so Cargo decides what is out of date.
static-%:
	deploy/packaging/static.sh $(PROFILE) $* $(STATIC)/$*/hookway

image: static-$(ARCH)
	deploy/packaging/image.sh $(STATIC)/$(ARCH)/hookway $(ARCH) "$(IMAGE)" "$(DIST)/hookway-image.tar"

dist: $(addprefix static-,$(ARCHES))
	@$(MAKE) --no-print-directory pack
	$(if $(filter arm64,$(ARCHES)),,@echo "Left out arm64, whose toolchain is not installed.")

# These are the steps of a release, which CONTRIBUTING.md describes. They take the binaries that are in $(STATIC).
TAG =
REGISTRY =

check-tag:
	@[ "$(TAG)" = "v$(VERSION)" ] || { echo "TAG must be v$(VERSION), the version in Cargo.toml." >&2; exit 1; }

pack:
	@e2e/install-packages.sh dpkg-deb rpmbuild
	deploy/packaging/dist.sh $(STATIC) "$(DIST)" $(ARCHES)

push:
	@e2e/install-packages.sh skopeo
	deploy/packaging/push.sh $(STATIC) "$(DIST)" "$(REGISTRY)" $(ARCHES)

github-release: check-tag
	deploy/packaging/github-release.sh "$(DIST)" "$(TAG)"

# docs/reference/performance.md has the choices: ONLY, ROUNDS, HOOKWAY, KONNECTIVITY_SERVER and KONNECTIVITY_AGENT.
ONLY =
ROUNDS = 9
HOOKWAY =
bench: $(if $(HOOKWAY),,static-$(NATIVE))
	@e2e/install-packages.sh haproxy knot unbound nginx dnsperf h2load vde
	cargo build --locked --profile tuning --package hookway --package hookway-bench
	target/tuning/hookway-bench --hookway "$(or $(HOOKWAY),$(STATIC)/$(NATIVE)/hookway)" \
		--rounds $(ROUNDS) --only $(ONLY) \
		$(addprefix --konnectivity-server=,$(KONNECTIVITY_SERVER)) $(addprefix --konnectivity-agent=,$(KONNECTIVITY_AGENT))

manifests:
	deploy/packaging/manifests.sh deploy/manifests
