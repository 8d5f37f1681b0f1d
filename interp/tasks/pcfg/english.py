"""The default grammar.

Subjects (1 singular, 2 plural) agree with verbs across any number of modifiers, so the best guess
at a word depends on the tree. Phrases attach in several ways, and some words have several tags.
"""

ENGLISH = """\
S -> NP1 VP1 [0.47] | NP2 VP2 [0.47] | S 'and' S [0.06]
NP -> NP1 [0.5] | NP2 [0.5]
NP1 -> D1 N1 [0.42] | D1 Adj N1 [0.16] | Name [0.12] | NP1 PP [0.15] | NP1 Rel1 [0.15]
NP2 -> D2 N2 [0.36] | D2 Adj N2 [0.14] | N2 [0.17] | NP2 PP [0.14] | NP2 Rel2 [0.15]
NP2 -> NP 'and' NP [0.04]
Rel1 -> 'that' VP1 [0.55] | 'that' Gap [0.45]
Rel2 -> 'that' VP2 [0.55] | 'that' Gap [0.45]
Gap -> NP1 V1 [0.5] | NP2 V2 [0.5]
VP1 -> V1 NP [0.52] | I1 [0.3] | VP1 PP [0.1] | 'thinks' S [0.08]
VP2 -> V2 NP [0.52] | I2 [0.3] | VP2 PP [0.1] | 'think' S [0.08]
PP -> P NP [1.0]
D1 -> 'the' [0.5] | 'a' [0.35] | 'that' [0.15]
D2 -> 'the' [0.5] | 'some' [0.3] | 'two' [0.2]
N1 -> 'dog' [0.3] | 'cat' [0.25] | 'duck' [0.15] | 'fish' [0.15] | 'watch' [0.1] | 'saw' [0.05]
N2 -> 'dogs' [0.3] | 'cats' [0.25] | 'ducks' [0.2] | 'fish' [0.15] | 'watches' [0.1]
Name -> 'Ada' [0.6] | 'Bob' [0.4]
Adj -> 'old' [0.5] | 'small' [0.5]
V1 -> 'chases' [0.4] | 'likes' [0.25] | 'watches' [0.2] | 'saw' [0.15]
V2 -> 'chase' [0.4] | 'like' [0.25] | 'watch' [0.2] | 'saw' [0.15]
I1 -> 'sleeps' [0.5] | 'swims' [0.3] | 'ducks' [0.2]
I2 -> 'sleep' [0.4] | 'swim' [0.3] | 'duck' [0.15] | 'fish' [0.15]
P -> 'with' [0.45] | 'near' [0.4] | 'like' [0.15]
"""
