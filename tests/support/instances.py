"""Valid messages of every shape, out of the official schemas alone."""

from adcp_http.testing import instances
from adcp_http.testing.instances import load


class Instances(instances.Instances):
    def of_each_arm(self, path):
        """The least message for each arm of each union at its top. None where none was found."""
        root = load(self.release, path)
        parts = self.flat([root])
        arms = [arm for part in parts for key in ("oneOf", "anyOf") for arm in part.get(key, ())]
        return [self.make([root, arm]) for arm in arms] or [self.make([root])]

    def full(self, path):
        """With as many optional fields as go together, three levels down."""
        return self.make([load(self.release, path)], 3)
