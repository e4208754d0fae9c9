mod crds;
pub mod properties;
