from backend.npu.conftest import default_settings, room

__all__ = ["default_settings", "room"]
