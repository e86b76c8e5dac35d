//! A macro for enums that are serialized and displayed as a fixed label.

/// Defines an enum with one label per variant. Its `Ord` is the order of declaration.
macro_rules! labeled_enum {
    (
        $(#[$type_attribute:meta])*
        $type:ident { $($(#[$variant_attribute:meta])* $variant:ident = $label:literal,)+ }
    ) => {
        $(#[$type_attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
        pub enum $type {
            $($(#[$variant_attribute])* #[serde(rename = $label)] $variant,)+
        }

        impl $type {
            /// The string that represents this value in JSON.
            pub fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.label())
            }
        }
    };
}

pub(crate) use labeled_enum;
