"""Default calibration prompts, for data that has no questions."""

import random

from cast_export.benchmarks.tasks.pope import format_question
from cast_export.datasets import Sample

# The first two are the paper's; the other fourteen were written for this project.
CAPTION_QUERIES = (
    "Please describe this image in detail.",
    "Analyze the image in a comprehensive and detailed manner.",
    "Describe the image.",
    "Write a caption for this photograph.",
    "What does this picture show?",
    "Give a full account of everything visible here.",
    "Tell me what you see.",
    "Summarize the scene in this image.",
    "Describe this picture for someone who cannot see it.",
    "List the things in this image and where they are.",
    "Write a paragraph about this photo.",
    "Provide alt text for this image.",
    "Go through the picture from foreground to background.",
    "What is going on in this scene? Describe it carefully.",
    "Put the contents of this image into words.",
    "Give me a short description of the photo.",
)

OPEN_QUESTIONS = (
    "Why might someone have taken this photograph?",
    "What is likely to happen next?",
    "What time of day is it, and how can you tell?",
    "What risks should someone in this place watch for?",
    "Which color stands out the most?",
    "How many separate things are in the foreground?",
    "What could be done to improve this place?",
    "Was this taken indoors or outdoors?",
    "What is the largest thing here made of?",
    "Is any writing visible, and what does it say?",
    "Who would find this picture useful?",
    "What is on the left side?",
    "What season might it be?",
    "Where in the world could this be?",
    "What color is the background? Answer briefly.",
    "How many people can you count? Answer briefly.",
)

OBJECT_PROMPT_TEMPLATES = (
    "Is there {an object} in the image?",
    "Is there {an object} in this picture?",
    "Does the image contain {an object}?",
    "Can you see {an object} in the photo?",
    "Is there {an object} in the image? Answer yes or no.",
    "Is {an object} visible here?",
)

TEXT_QUESTIONS = (
    "Name three kinds of fruit.",
    "Why is the sky blue?",
    "Write one sentence about the sea.",
    "What is five times six?",
    "Who wrote Romeo and Juliet?",
    "How do I boil an egg?",
    "What is the longest river in Africa?",
    "Give a word that means happy.",
    "Is a whale a fish?",
    "How many sides does a triangle have?",
    "What does a thermometer measure?",
    "Translate 'thank you' into Spanish.",
    "What is the tallest mountain on Earth?",
    "Which animal is the fastest on land?",
    "How many minutes are in an hour?",
    "What is 9 minus 4?",
    "Which metal is liquid at room temperature?",
    "Who painted the Mona Lisa?",
    "What currency is used in India?",
    "Which season follows autumn?",
    "Where do penguins live?",
    "What is the plural of mouse?",
    "Why do leaves fall?",
    "What is bread made from?",
    "Which ocean lies between Africa and Australia?",
    "How many wheels does a tricycle have?",
    "What is a baby sheep called?",
    "Is the sun a star?",
    "Explain what a library is.",
    "What do you get by mixing blue and yellow paint?",
    "Which gas do plants take in?",
    "Suggest a name for a bakery.",
    "What is 8 times 3?",
    "What is 12 divided by 4?",
    "Add 7 and 9.",
    "What is half of 18?",
    "Which is larger, 14 or 41?",
    "What is 10 - 7?",
    "What number comes after 29?",
    "If I have 3 apples and buy 2 more, how many do I have?",
    "Count from one to five.",
    "Is 7 an even number?",
    "How many centimeters are in a meter?",
    "How many players are on a soccer team?",
    "How many letters are in the alphabet?",
    "How many continents are there?",
    "Which country is Barcelona in?",
    "Which river flows through London?",
    "What is the largest city in Australia?",
    "Which country has the most people?",
    "Where are the pyramids?",
    "Name a country in South America.",
    "Which state is Los Angeles in?",
    "What is the largest desert?",
    "Who was the first president of the United States?",
    "Who first walked on the Moon?",
    "When did the Second World War end?",
    "Who wrote Oliver Twist?",
    "Who invented the telephone?",
    "Who composed The Magic Flute?",
    "What is the chemical symbol for gold?",
    "At what temperature does water boil?",
    "Which planet has rings?",
    "What is the closest star to Earth?",
    "Which gas do people need to breathe?",
    "What causes the tides?",
    "What is the hardest mineral?",
    "What do cows drink?",
    "Which bird cannot fly?",
    "What does a caterpillar turn into?",
    "Which animal has a trunk?",
    "What is a group of wolves called?",
    "What do pandas eat?",
    "What is the past tense of go?",
    "Give an antonym of brave.",
    "Give a synonym of quick.",
    "What does 'ancient' mean?",
    "Which word rhymes with cat?",
    "Spell the word 'friend'.",
    "Translate 'good morning' into German.",
    "Correct this sentence: She go to school.",
    "Finish the saying: better late than",
    "Which does not belong: apple, pear, hammer?",
    "Hand is to glove as foot is to what?",
    "Which month comes before June?",
    "Which day follows Friday?",
    "Which is heavier, a brick or a feather?",
    "Can a fish climb a tree?",
    "True or false: spiders are insects.",
    "What is paper made from?",
    "Which tool drives a nail?",
    "Which instrument has black and white keys?",
    "What does a dentist do?",
    "What shape is a stop sign?",
    "What does CPU stand for?",
    "How do I print a line in Python?",
    "How do I make tea?",
    "Give one tip for sleeping well.",
    "Write a short birthday greeting.",
    "Hello, who are you?",
)


def select_question(sample: Sample, seed: int) -> str:
    """Return a non-caption question for a sample.

    Args:
        sample: Its own question is preferred, then one about one of its objects, then an open question.
        seed: Seeds the selection, together with the image key.
    """
    if sample.question:
        return sample.question
    rng = random.Random(f"question {seed} {sample.image.key}")
    if sample.objects:
        return format_question(rng.choice(OBJECT_PROMPT_TEMPLATES), rng.choice(sorted(sample.objects)))
    return rng.choice(OPEN_QUESTIONS)
