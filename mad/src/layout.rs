//! The macros that declare a wire layout and its accessors.

/// Declares a struct whose bytes are its wire form. Its default is all zeros.
macro_rules! layout {
    ($(#[$meta:meta])* $vis:vis struct $name:ident { $($shown:vis $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::KnownLayout)]
        #[derive(zerocopy::Immutable, zerocopy::Unaligned)]
        #[repr(C)]
        $vis struct $name { $($shown $field: $type,)* }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    };
}

/// Declares big-endian 32-bit words of bit fields, most significant first. They are never
/// exported, but zerocopy needs a layout's last field to be as public as the layout.
macro_rules! words {
    ($($name:ident { $($body:tt)* })*) => {$(
        #[bitfield_struct::bitfield(
            u32, order = Msb, debug = false, default = false, new = false, conversion = false,
            repr = zerocopy::network_endian::U32,
            from = zerocopy::network_endian::U32::new,
            into = zerocopy::network_endian::U32::get
        )]
        #[derive(PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::KnownLayout)]
        #[derive(zerocopy::Immutable, zerocopy::Unaligned)]
        #[allow(unreachable_pub, missing_debug_implementations)]
        pub struct $name { $($body)* }
    )*};
}

/// Gives a layout a getter and a setter for each field, and lists the fields for display.
///
/// `name, set_name: Type;` is a field of the struct, and `name, set_name: Type => word;` a bit field
/// of its `word`. The getters after `shown` are written by hand, and are listed too.
macro_rules! accessors {
    (
        $name:ident { $($(#[$doc:meta])* $get:ident, $set:ident: $type:ty $(=> $word:ident)?;)* }
        $(shown $($extra:ident),*)?
    ) => {
        impl $name {
            $(
                $(#[$doc])*
                #[inline]
                pub fn $get(&self) -> $type {
                    accessors!(@get self $get $($word)?)
                }

                #[doc = concat!("Sets [`", stringify!($get), "`](Self::", stringify!($get), ").")]
                #[inline]
                pub fn $set(&mut self, value: $type) -> &mut Self {
                    accessors!(@set self value $get $set $($word)?);
                    self
                }
            )*

            /// Calls `visit` with the name and value of each field.
            pub fn for_each_field(&self, mut visit: impl FnMut(&'static str, $crate::Value<'_>)) {
                $(visit(stringify!($get), self.$get().into());)*
                $($(visit(stringify!($extra), self.$extra().into());)*)?
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($get), &self.$get()))*
                    $($(.field(stringify!($extra), &self.$extra()))*)?
                    .finish()
            }
        }
    };
    (@get $this:ident $get:ident) => { $this.$get };
    (@get $this:ident $get:ident $word:ident) => { $this.$word.$get() };
    (@set $this:ident $value:ident $get:ident $set:ident) => { $this.$get = $value };
    (@set $this:ident $value:ident $get:ident $set:ident $word:ident) => {
        $this.$word.$set($value)
    };
}
