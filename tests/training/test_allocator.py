import platform

import pytest

from mmseq2set.training.allocator import retain_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_without_page_faults():
    import resource

    def count_page_faults():
        initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        [b"x" * 2**23 for _ in range(20)]  # 40,960 pages
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count

    retain_freed_memory()
    count_page_faults()
    assert count_page_faults() < 4000
