"""256 common words of one length, so that a prompt's token count does not depend on the draw.

Each is one token for the tokenizers of SmolLM2, GPT-2, T5, BERT and XLM-R.
"""

_TEXT = """
also area away back ball band bank base beat bell best blue boat body bone book
born both call card care case cast cell chat city code coin come cook cool copy
core cost dark data date days deep does done door down draw drop each edge else
even ever face fact fall fast feed file fill film find fire fish five flag flat
flow folk food foot form four free from fuel full fund game gate gold good half
hand hard have head heat held help here high hill hold hole home hook host hour
icon into item join just keep kind know land last late lead left less life like
line link list live load lock long look loop made mail main make many mark mass
meal mean menu mind miss mode more most move name need news next note once only
open over pack page paid pair part pass past path pick pipe plan play plot plus
pool port post push race rain rank rate read real rent rest rich ride risk road
rock role roll room root rule safe same save seen self send sent ship show side
sign site size skin soft some soon sort spot star step stop such take talk task
team term test text than that them then they this time tool town tree true turn
type unit upon used user very view wait walk wall ways wear week well went were
west what when wide wild will wind with wood word work yard year your zero zone
"""
WORDS = tuple(_TEXT.split())
