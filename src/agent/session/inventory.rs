//! The part of the report that tells of the hardware, the boot and the node's certificates.

use std::{path::Path, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::{task::JoinHandle, time::Instant};

use crate::{
    agent::host::{boot, hardware, node::control_plane, sysctl},
    api::{hardware::Hardware, host::Report},
};

const HARDWARE_PERIOD: Duration = Duration::from_secs(60);
const RPM_PERIOD: Duration = Duration::from_secs(10 * 60);

/// Keeps what is slow to read.
pub struct Inventory {
    /// The kernel works it out from the clock, so it would move with each correction of that.
    boot_time: Option<Timestamp>,
    hardware: (Instant, Hardware),
    rpm_question: (Instant, Option<JoinHandle<Option<String>>>),
    rpm_answer: Option<String>,
}

impl Inventory {
    pub fn new() -> Self {
        Self { boot_time: boot::time(), hardware: read_hardware(), rpm_question: ask_rpm(), rpm_answer: None }
    }

    pub fn add_to(&mut self, report: &mut Report, state_dir: &Path) {
        if self.hardware.0.elapsed() >= HARDWARE_PERIOD {
            self.hardware = read_hardware();
        }
        if let Some(Ok(answer)) =
            self.rpm_question.1.take_if(|task| task.is_finished()).and_then(FutureExt::now_or_never)
        {
            self.rpm_answer = answer;
        }
        if self.rpm_question.0.elapsed() >= RPM_PERIOD {
            self.rpm_question = ask_rpm();
        }
        report.hardware = self.hardware.1.clone();
        (report.boot.id, report.boot.time) = (sysctl::boot_id().trim().into(), self.boot_time);
        report.boot.reboot_required = boot::reboot_required(state_dir).or(self.rpm_answer.clone()).unwrap_or_default();
        report.node_certificates_expire_at = control_plane::certificates_expiry();
    }
}

fn read_hardware() -> (Instant, Hardware) {
    (Instant::now(), hardware::read("/".as_ref()))
}

fn ask_rpm() -> (Instant, Option<JoinHandle<Option<String>>>) {
    (Instant::now(), Some(tokio::spawn(boot::reboot_required_by_rpm())))
}
