"""The name that version 0.1.0 put in a pickle of what `rt.trace` gives. Nothing else imports it."""

from remotetensor.graph.frontends.traced import Traced as Traced
