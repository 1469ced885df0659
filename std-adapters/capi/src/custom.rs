//! Domains made of the caller's callbacks.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{io, ptr};

use pinlane::domain::{
    Access, Domain, DomainError, DomainInfo, KeyError, KeyFamily, MemoryKinds, Registration,
    RemoteKey,
};
use pinlane::memory::{MemoryKind, Span};

use crate::arguments::{UserData, Versioned, check_flags, create, given, required, string};
use crate::domain::{Kind, PINLANE_DOMAIN_FLAG_DEVICE_MEMORY, pinlane_domain};
use crate::errno::{CallbackError, Errno, REGISTER_CALLBACK};
use crate::error::{Result, guard};
use crate::key::PINLANE_MAX_TOKEN_SIZE;
use crate::memory::PINLANE_ACCESS_READ_ONLY;

/// One range of memory, as a custom domain's callbacks see it. Both get the same struct.
#[repr(C)]
pub struct pinlane_region {
    /// In: the first byte. In host memory that pinlane allocated, it starts a page.
    pub address: *mut c_void,
    /// In: the number of bytes.
    pub length: usize,
    /// In: the PINLANE_ACCESS_ bits that peers are to get. Local access is always wanted, which
    /// includes writing unless PINLANE_ACCESS_READ_ONLY is set.
    pub access: u32,
    /// In: the number of the GPU that the memory is on, or -1 for host memory.
    pub device: c_int,
    /// Out: yours, such as the struct ibv_mr.
    pub handle: *mut c_void,
    /// Out: what buffers give as their descriptor.
    pub descriptor: *mut c_void,
    /// Out: what peers call the first byte. It starts as the address.
    pub base: u64,
    /// Out: how many bytes of the token are set. It starts as 0, for no key.
    pub token_size: usize,
    /// Out: the device's own key. Store a number little-endian.
    pub token: [u8; PINLANE_MAX_TOKEN_SIZE],
}

/// For pinlane_domain_create_custom. The callbacks run on whichever threads use an allocator or
/// reclaim from a stream, perhaps several at once, and return 0 or a negative errno.
#[repr(C)]
pub struct pinlane_custom_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required. Its error goes to the call that needed the memory.
    pub register_region:
        Option<unsafe extern "C" fn(context: *mut c_void, region: *mut pinlane_region) -> c_int>,
    /// Required. After an error the memory stays mapped for good: see pinlane_leaked_bytes.
    pub deregister_region:
        Option<unsafe extern "C" fn(context: *mut c_void, region: *const pinlane_region) -> c_int>,
    /// Passed to both.
    pub context: *mut c_void,
    /// The name in errors.
    pub name: *const c_char,
    /// Any number that your ranks agree on. Keys of another family are refused.
    pub key_family: u32,
    /// PINLANE_DOMAIN_FLAG_ bits.
    pub flags: u32,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_custom_options {}

struct Custom {
    info: DomainInfo,
    register: unsafe extern "C" fn(*mut c_void, *mut pinlane_region) -> c_int,
    deregister: unsafe extern "C" fn(*mut c_void, *const pinlane_region) -> c_int,
    context: UserData,
}

impl Custom {
    /// # Safety
    ///
    /// The name is null or valid, and the callbacks keep to what `Domain` demands.
    unsafe fn new(options: &pinlane_custom_options) -> Result<Self> {
        check_flags(options.flags, PINLANE_DOMAIN_FLAG_DEVICE_MEMORY, "flags")?;
        // SAFETY: the caller vouches for it.
        let name = unsafe { string(options.name) };
        let mut info = DomainInfo::new(name.unwrap_or("custom domain".into()));
        let family = given(options.key_family).map_or(*b"cust", u32::to_le_bytes);
        info.key_family = Some(KeyFamily::new(family));
        info.key_size = PINLANE_MAX_TOKEN_SIZE;
        if options.flags & PINLANE_DOMAIN_FLAG_DEVICE_MEMORY != 0 {
            info.memory_kinds = MemoryKinds::all();
        }
        Ok(Self {
            info,
            register: required(options.register_region, "options->register_region")?,
            deregister: required(options.deregister_region, "options->deregister_region")?,
            context: UserData::new(options.context),
        })
    }

    fn check(&self, callback: &'static str, code: c_int) -> std::result::Result<(), DomainError> {
        if code == 0 {
            return Ok(());
        }
        let error = io::Error::from_raw_os_error(CallbackError { callback, code }.errno());
        let (domain, meaning) = (self.info.name.clone(), error.kind().to_string().into());
        Err(DomainError::Call { domain, call: callback, code, meaning, cure: None })
    }

    fn key(
        &self,
        region: &pinlane_region,
        span: Span,
        access: Access,
    ) -> std::result::Result<Option<RemoteKey>, KeyError> {
        let size = region.token_size;
        if size == 0 || !access.intersects(Access::REMOTE) {
            return Ok(None);
        }
        let token = region.token.get(..size).ok_or(KeyError::TokenTooLong(size))?;
        RemoteKey::new(&self.info, token, region.base, span.len() as u64, access).map(Some)
    }
}

// SAFETY: the caller of `new` vouched for the callbacks.
unsafe impl Domain for Custom {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(
        &self,
        span: Span,
        access: Access,
    ) -> std::result::Result<Registration, DomainError> {
        let mut region = Box::new(pinlane_region {
            address: span.address().cast(),
            length: span.len(),
            access: u32::from((access & Access::REMOTE).bits())
                | if access.contains(Access::LOCAL_WRITE) { 0 } else { PINLANE_ACCESS_READ_ONLY },
            device: match span.kind() {
                MemoryKind::Device(device) | MemoryKind::Managed(device) => device.ordinal as c_int,
                _ => -1,
            },
            handle: ptr::null_mut(),
            descriptor: ptr::null_mut(),
            base: span.address().addr() as u64,
            token_size: 0,
            token: [0; PINLANE_MAX_TOKEN_SIZE],
        });
        // SAFETY: the caller gave us this function for this context.
        self.check(REGISTER_CALLBACK, unsafe {
            (self.register)(self.context.get(), &mut *region)
        })?;
        let (key, descriptor) = (self.key(&region, span, access), region.descriptor);
        let registration =
            Registration::new(Box::into_raw(region).cast()).with_descriptor(descriptor);
        match key {
            Ok(key) => Ok(key.into_iter().fold(registration, Registration::with_key)),
            // SAFETY: it was made just now, for this span.
            Err(cause) => match unsafe { self.deregister(span, &registration) } {
                Ok(()) => Err(DomainError::Unsupported {
                    domain: self.info.name.clone(),
                    request: format!("the key that `{REGISTER_CALLBACK}` gave: {cause}"),
                }),
                // An error would unmap memory that the device still has, so go on with no key.
                Err(_) => Ok(registration),
            },
        }
    }

    unsafe fn deregister(
        &self,
        _: Span,
        registration: &Registration,
    ) -> std::result::Result<(), DomainError> {
        let region = registration.handle().cast::<pinlane_region>();
        // SAFETY: the caller gave us this function for this context.
        self.check("deregister_region", unsafe { (self.deregister)(self.context.get(), region) })?;
        // SAFETY: `register` boxed it, and a registration that has ended never comes here again.
        drop(unsafe { Box::from_raw(region) });
        Ok(())
    }
}

/// Makes a domain of your own register and deregister callbacks. Registering must leave the bytes
/// as they are, and once deregistering succeeds the device must not touch them. Allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_domain_create_custom(
    options: *const pinlane_custom_options,
    domain: Option<&mut MaybeUninit<*mut pinlane_domain>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and their callbacks.
    let make = || unsafe { Custom::new(&pinlane_custom_options::read(options, "options")?) };
    guard(|| create(domain, "domain", || Ok(pinlane_domain::new(Kind::Other(Arc::new(make()?))))))
}
