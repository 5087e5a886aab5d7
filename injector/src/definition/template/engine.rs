//! The configuration of MiniJinja, its limits, and the wording of its errors.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, ErrorKind, Expression, UndefinedBehavior};
use serde_json::Value;

/// Runs `work` in a new thread with a very large stack, and waits for it.
///
/// MiniJinja recurses once for each term of an expression, and a stack overflow would end the process.
pub(crate) fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(DEEP_STACK_BYTES);
        let thread = builder.spawn_scoped(scope, work).map_err(|error| error.to_string())?;
        thread.join().map_err(|_| "the template engine failed".into())
    })
}

/// The MiniJinja environment that every template starts from.
pub(super) static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    super::filters::add_to(&mut environment);
    // A YAML block scalar keeps its last newline, and so must a template in one.
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default());
    environment
});

/// The limit on the length of one value that contains expressions.
pub(super) const MAX_SOURCE_BYTES: usize = 8 << 10;

/// The variables that an expression can use, by name.
pub(super) type Variables = BTreeMap<String, minijinja::Value>;

/// One MiniJinja expression, with its source for error messages.
pub(super) struct CompiledExpression {
    source: String,
    compiled: Expression<'static, 'static>,
}

impl CompiledExpression {
    /// Compiles an expression that is given without its braces.
    pub(super) fn compile(source: &str) -> Result<Self, String> {
        check_length(source)?;
        let compiled =
            ENVIRONMENT.compile_expression_owned(source.to_owned()).map_err(|error| engine_error(source, &error))?;
        Ok(Self { source: source.trim().into(), compiled })
    }

    /// Evaluates the expression to a value of any type.
    pub(super) fn eval(&self, variables: &Variables) -> Result<minijinja::Value, String> {
        self.compiled.eval(variables.clone()).map_err(|error| engine_error(&self.source, &error))
    }

    /// Evaluates the expression to a string, an integer or a boolean. A fraction becomes a string.
    pub(super) fn eval_scalar(&self, variables: &Variables) -> Result<Value, String> {
        let value = self.eval(variables)?;
        match value.kind() {
            ValueKind::Bool => Ok(value.is_true().into()),
            ValueKind::Number | ValueKind::String => match value.as_i64() {
                Some(integer) if value.is_integer() => Ok(integer.into()),
                _ => Ok(value.to_string().into()),
            },
            ValueKind::Undefined | ValueKind::None => {
                Err(error_in(&self.source, "it has no value; give it one with `| default(…)`"))
            }
            _ => Err(error_in(&self.source, "it is a list or a mapping; use `$for`, `| join` or `| tojson`")),
        }
    }

    /// Evaluates the expression to something that can be iterated over.
    pub(super) fn eval_items(&self, variables: &Variables) -> Result<minijinja::value::ValueIter, String> {
        self.eval(variables)?.try_iter().map_err(|error| engine_error(&self.source, &error))
    }
}

pub(super) fn check_length(source: &str) -> Result<(), String> {
    if source.len() > MAX_SOURCE_BYTES {
        let problem = format!("the value is over {} KiB; split it, or move it to the values", MAX_SOURCE_BYTES >> 10);
        return Err(error_in(source, &problem));
    }
    Ok(())
}

/// Describes an error that MiniJinja reported for `source`.
pub(super) fn engine_error(source: &str, error: &minijinja::Error) -> String {
    let problem = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it does too much work; make it loop less".into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error_in(source, &problem)
}

fn error_in(source: &str, problem: &str) -> String {
    format!("in `{source:.80}`, {problem}")
}

/// MiniJinja's limit on the work of one evaluation. It allows about this many instructions, or 3 MB of data.
const FUEL: u64 = 50_000;
/// The size of the stack for MiniJinja's recursion. It is ample for the longest chain of terms in [`MAX_SOURCE_BYTES`].
/// Only the pages that are used take memory.
const DEEP_STACK_BYTES: usize = 128 << 20;
