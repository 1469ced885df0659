//! The devices that the environment chooses, and what NCCL is told of them.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{env, ptr, slice};

use pinlane::buffer::{Device as OnDevice, Registered};
use pinlane::domain::{Accelerator, LibfabricOptions, MemoryKinds};
use pinlane::memory::{MemorySource, Vendor};

use crate::abi::{PTR_CUDA, PTR_DMABUF, PTR_HOST, Properties, Status};
use crate::connection::MAX_GROUP;
use crate::error::{Result, guarded};
use crate::lock;
use crate::network::Network;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_COMMS: c_int = 65_536;

/// Set once, because NCCL keeps their numbers and their strings.
static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

pub(crate) struct Device {
    options: LibfabricOptions,
    timeout: Duration,
    name: CString,
    pci_path: Option<CString>,
    megabits: c_int,
    kinds: c_int,
    summary: String,
    /// Its comms keep it open, so that no thread or file is left when NCCL unloads the plugin.
    network: Mutex<Weak<Network>>,
}

/// Chooses the devices, unless an earlier call has, and logs them. On failure there are none.
pub(crate) fn init() {
    if DEVICES.get().is_none() {
        match choose() {
            Ok(devices) => {
                DEVICES.get_or_init(|| devices);
                // SAFETY: the function never unwinds, and the plugin is never unmapped.
                unsafe { libc::atexit(stop_engines) };
            }
            Err(error) => tracing::warn!("no device: {}", error.reason),
        }
    }
    for (index, device) in all().iter().enumerate() {
        tracing::info!("device {index} is {}", device.summary);
    }
}

pub(crate) fn all() -> &'static [Device] {
    DEVICES.get().map_or(&[], Vec::as_slice)
}

pub(crate) fn get(index: c_int) -> Result<&'static Device> {
    let device = usize::try_from(index).ok().and_then(|index| all().get(index));
    let count = all().len();
    device.ok_or_else(|| Status::InvalidArgument.because(format!("no device {index} of {count}")))
}

/// A program may exit with comms open, and no thread may be in libfabric when its destructor runs.
extern "C" fn stop_engines() {
    guarded("exit", || {
        // In a forked child, a lock may be held for ever.
        let open = all().iter().filter_map(|device| device.network.try_lock().ok()?.upgrade());
        open.for_each(|network| network.stop());
        Ok(())
    });
}

fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn choose() -> Result<Vec<Device>> {
    let timeout = setting("PINLANE_NCCL_TIMEOUT_MS").map_or(Ok(DEFAULT_TIMEOUT), |text| {
        let millis = text.parse::<u32>().ok().filter(|&millis| millis > 0);
        millis.map(|millis| Duration::from_millis(millis.into())).ok_or_else(|| {
            let reason = format!("PINLANE_NCCL_TIMEOUT_MS is {text:?}, not a count above 0");
            Status::InvalidArgument.because(reason)
        })
    })?;
    let provider = setting("PINLANE_NCCL_PROVIDER");
    let provider = provider.as_deref().unwrap_or(LibfabricOptions::DEFAULT_PROVIDER);
    let options = LibfabricOptions::new().provider(provider);
    let Some(interfaces) = setting("PINLANE_NCCL_IFACE") else {
        return Ok(vec![Device::probe(options, timeout)?]);
    };
    let probe = |name: &str| Device::probe(options.clone().interface(name.trim()), timeout);
    interfaces.split(',').map(probe).collect()
}

/// Opens a network that carries GPU memory. A provider may claim that it can, and yet have been
/// built without CUDA or lack the kernel's help, so this tries each step.
fn open_for_gpus(options: &LibfabricOptions, timeout: Duration) -> Result<Arc<Network>> {
    let gpu = Accelerator::current(Vendor::Cuda)?;
    gpu.flush_remote_writes()?;
    let network = Network::open(options, timeout)?;
    let domains = slice::from_ref(network.endpoint.domain());
    Registered::<OnDevice>::new(gpu.allocate(4096, 1)?, domains)
        .map_err(|error| Status::SystemError.because(error))?;
    Ok(network)
}

impl Device {
    /// Opens the network once, so that NCCL can still fall back to its own if that fails.
    fn probe(for_host: LibfabricOptions, timeout: Duration) -> Result<Self> {
        let for_gpus = for_host.clone().device_memory(true);
        let (network, options, memory) = match open_for_gpus(&for_gpus, timeout) {
            Ok(network) => (network, for_gpus, "host and GPU memory".to_owned()),
            Err(why) => {
                let memory = format!("host memory only ({})", why.reason);
                (Network::open(&for_host, timeout)?, for_host, memory)
            }
        };
        let info = network.endpoint.domain().info();
        let nic = info.nic.clone().expect("a libfabric domain has a NIC");
        let has_cuda = info.memory_kinds.contains(MemoryKinds::CUDA);
        let megabits = nic.bits_per_second.unwrap_or(0) / 1_000_000;
        let c_string = |bytes| CString::new(bytes).expect("it was a C string or a path");
        Ok(Self {
            summary: format!(
                "{} on {}, {}, {memory}{}",
                nic.provider,
                nic.interface,
                if megabits > 0 { format!("{megabits} Mbit/s") } else { "speed unknown".into() },
                if info.takes_dmabuf { ", dma-bufs" } else { "" },
            ),
            name: c_string(nic.interface.into_bytes()),
            pci_path: nic.sysfs_path.map(|path| c_string(path.into_os_string().into_vec())),
            megabits: megabits.try_into().unwrap_or(c_int::MAX),
            kinds: PTR_HOST
                | if has_cuda { PTR_CUDA } else { 0 }
                | if info.takes_dmabuf { PTR_DMABUF } else { 0 },
            network: Mutex::default(),
            options,
            timeout,
        })
    }

    pub(crate) fn properties(&'static self) -> Properties {
        Properties {
            name: self.name.as_ptr(),
            pci_path: self.pci_path.as_deref().map_or(ptr::null(), |path| path.as_ptr()),
            // Equal numbers tell NCCL that two devices share a port.
            guid: all().iter().take_while(|other| other.name != self.name).count() as u64,
            ptr_support: self.kinds,
            reg_is_global: 1,
            speed: self.megabits,
            port: 0,
            latency: 0.0,
            max_comms: MAX_COMMS,
            max_recvs: MAX_GROUP as c_int,
            net_device_type: 0,
            net_device_version: 0,
        }
    }

    /// The network that its comms share, which is opened if there are none.
    pub(crate) fn network(&self) -> Result<Arc<Network>> {
        let mut shared = lock(&self.network);
        let open = || Network::open(&self.options, self.timeout);
        let network = shared.upgrade().map_or_else(open, Ok)?;
        *shared = Arc::downgrade(&network);
        Ok(network)
    }
}
