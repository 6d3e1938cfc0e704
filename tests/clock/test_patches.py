from pytest_llmfault._clock import Patches


def shouting(original):
    return lambda self: original(self).upper() + "!"


def greeters():
    class Base:
        def greet(self):
            return "hello"

    class Child(Base):
        pass

    return Base, Child


def test_wrapping_twice_wraps_once_and_undo_restores():
    base, _ = greeters()
    original, patches = base.greet, Patches()
    for _ in range(2):
        patches.wrap(base, "greet", shouting)
        patches.wrap(base, "greet", shouting)
        assert (base().greet(), base.greet.__name__) == ("HELLO!", "greet")
        patches.undo()
        assert base.greet is original


def test_an_inherited_method_is_inherited_again():
    _, child = greeters()
    patches = Patches()
    patches.wrap(child, "greet", shouting)
    patches.undo()
    assert "greet" not in vars(child)


def test_undo_leaves_a_later_patch_by_someone_else():
    base, _ = greeters()
    patches = Patches()
    patches.wrap(base, "greet", shouting)
    base.greet = theirs = lambda self: "theirs"
    patches.undo()
    assert base.greet is theirs
