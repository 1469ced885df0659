//! How the owner of a slot run or a staging block reaches its bytes.

/// Gives a [`Buffer`](super::Buffer) what its exposure allows: slices, or a key. The type's
/// parameter must be the exposure that its region was registered for.
macro_rules! views {
    ($buffer:ident) => {
        impl std::ops::Deref for $buffer<$crate::buffer::Local> {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                // SAFETY: a `Local` region is initialised, private host memory that no peer can
                // reach, and `Buffer` promises that this range of it is ours alone.
                unsafe { std::slice::from_raw_parts(self.address(), Buffer::len(self)) }
            }
        }

        impl std::ops::DerefMut for $buffer<$crate::buffer::Local> {
            #[inline]
            fn deref_mut(&mut self) -> &mut [u8] {
                // SAFETY: as in `deref`, and we are borrowed exclusively.
                unsafe { std::slice::from_raw_parts_mut(self.address(), Buffer::len(self)) }
            }
        }

        impl $buffer<$crate::buffer::Exposed> {
            /// The key with which peers reach these bytes through `domain`. Wait-free; does not
            /// allocate.
            ///
            /// # Errors
            ///
            /// The buffer is not registered with `domain`, or that has no keys.
            pub fn remote_key(
                &self,
                domain: &dyn $crate::domain::Domain,
            ) -> Result<$crate::domain::RemoteKey, $crate::domain::KeyError> {
                self.region().remote_key(domain, self.range())
            }
        }
    };
}

pub(super) use views;
