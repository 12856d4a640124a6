//! Statements that stop compiling when a public type changes.

/// The struct can be written as a literal, with exactly these fields of exactly these types.
macro_rules! literal {
    ($name:ident { $($field:ident: $kind:ty),* $(,)? }) => {
        let _ = |($($field,)*): ($($kind,)*)| $name { $($field),* };
    };
}

/// These fields can be read and written, in a struct that has private ones too.
macro_rules! fields {
    ($name:ident { $($field:ident: $kind:ty),* $(,)? }) => {
        let _ = |value: &mut $name| { $(let _: &mut $kind = &mut value.$field;)* };
    };
}

/// A match on these variants is exhaustive, and each can be built from exactly these fields.
macro_rules! variants {
    ($name:ident {
        $($variant:ident $(($($item:ident: $item_kind:ty),*))? $({$($field:ident: $kind:ty),*})?),* $(,)?
    }) => {
        let _ = |value: $name| match value {
            $($name::$variant $(($($item),*))? $({$($field),*})? => {
                $($(let _: &$item_kind = &$item;)*)?
                $($(let _: &$kind = &$field;)*)?
                let _ = $name::$variant $(($($item),*))? $({$($field),*})?;
            })*
        };
    };
}

/// Each of the types has the bounds.
macro_rules! implements {
    ([$($bounds:tt)*] for $($kind:ty),* $(,)?) => {{
        const fn has_bounds<T: $($bounds)*>() {}
        $(has_bounds::<$kind>();)*
    }};
}
