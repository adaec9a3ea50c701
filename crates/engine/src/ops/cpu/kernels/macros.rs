//! Macros that unroll tiles, and that define instruction sets.

/// Calls `$kernel::<S, .., R>` with `R` the constant equal to `$rows`, from 1 to `TILE_ROWS`.
macro_rules! with_rows {
    ($rows:expr, $kernel:ident::<$($generic:tt),*>($($argument:expr),*)) => {
        match $rows {
            1 => $kernel::<$($generic,)* 1>($($argument),*),
            2 => $kernel::<$($generic,)* 2>($($argument),*),
            3 => $kernel::<$($generic,)* 3>($($argument),*),
            4 => $kernel::<$($generic,)* 4>($($argument),*),
            5 => $kernel::<$($generic,)* 5>($($argument),*),
            _ => $kernel::<$($generic,)* 6>($($argument),*),
        }
    };
}

/// Repeats `$body` for each `$row` below `$rows`. The compiler does not unroll so long a loop by itself, and
/// would then keep the sums in memory.
macro_rules! each_row {
    ($row:ident < $rows:expr, $body:expr) => {
        each_row!($row < $rows, $body, 0 1 2 3 4 5)
    };
    ($row:ident < $rows:expr, $body:expr, $($index:literal)*) => {$(
        let $row: usize = std::convert::identity($index);
        if $row < $rows {
            $body
        }
    )*};
}

/// Defines methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the instructions exist, and loads slice their input first.
            unsafe { $body }
        }
    )*};
}

/// Defines an architecture's proof types and `InstructionSet`. A row has a type, the value of `Kernels` that asks for it, and
/// its features. The fastest comes first.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instruction_sets {
    ($is_detected:ident: $($name:ident for $setting:ident with $($feature:tt),*;)*) => {
        #[derive(Clone, Copy)]
        pub enum InstructionSet {
            $($name($name),)*
        }

        impl InstructionSet {
            /// The fastest that the processor has and the setting allows.
            pub fn choose(kernels: Kernels) -> Option<Self> {
                let allows = |setting: Kernels| kernels == Kernels::Auto || kernels == setting;
                [$($name::detect().filter(|_| allows(Kernels::$setting)).map(Self::$name)),*].into_iter().flatten().next()
            }

            pub fn dispatch<W: WithSimd>(self, work: W) -> W::Output {
                match self {
                    $(Self::$name(simd) => work.with_simd(simd),)*
                }
            }
        }

        $(
            #[derive(Clone, Copy)]
            pub struct $name(());

            impl $name {
                pub fn detect() -> Option<Self> {
                    ($(std::arch::$is_detected!($feature))&&*).then_some(Self(()))
                }

                $(#[target_feature(enable = $feature)])*
                #[inline(never)]
                fn enter<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
            }

            impl Proof for $name {
                #[inline(always)]
                fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
                    // SAFETY: `self` proves that the instructions exist.
                    unsafe { Self::enter(kernel) }
                }
            }
        )*
    };
}
