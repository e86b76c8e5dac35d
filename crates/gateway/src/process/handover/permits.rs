//! The permits of a fixed `concurrency` that the old process still holds while it drains.

use std::sync::Arc;

use seawall_store::admission::AdmissionController;

use super::items::{Exporter, Item};

#[derive(Clone)]
pub(super) struct ClaimedPermits {
    controller: Arc<AdmissionController>,
    /// The count that the new process has.
    exported_count: u32,
}

impl ClaimedPermits {
    pub(super) fn new(controller: Arc<AdmissionController>) -> Self {
        Self { controller, exported_count: 0 }
    }
}

impl Item for ClaimedPermits {
    fn create_exporter(&self) -> Box<dyn Exporter> {
        Box::new(self.clone())
    }

    fn import_chunk(&self, chunk: &[u8]) -> anyhow::Result<()> {
        self.controller.set_external_permit_count(u32::from_be_bytes(chunk.try_into()?));
        Ok(())
    }

    fn finish_import(&self) {
        self.controller.set_external_permit_count(0);
    }
}

impl Exporter for ClaimedPermits {
    fn count_chunks(&self) -> usize {
        1
    }

    fn export_chunk(&mut self, _index: usize) -> Option<Vec<u8>> {
        let count = self.controller.count_claimed_permits();
        (std::mem::replace(&mut self.exported_count, count) != count)
            .then(|| count.to_be_bytes().into())
    }

    fn is_urgent(&self) -> bool {
        true
    }
}
