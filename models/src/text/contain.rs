//! The `tokenizers` library trusts its file, and panics over many a damaged one. Here that becomes an error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs a call of the library. A panic in it prints nothing, and costs only the text at hand.
pub(super) fn contained<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_INSIDE.get() {
                usual(info);
            }
        }));
    });
    let was_inside = IS_INSIDE.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_INSIDE.set(was_inside);
    outcome.unwrap_or_else(|_| Err("the parts of tokenizer.json do not fit together".into()))
}
