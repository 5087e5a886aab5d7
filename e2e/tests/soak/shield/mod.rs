//! The shield through faults and rollouts. These take minutes, so only `make soak` runs them.

mod faults;
mod real_pods;
