"""A small ResNet that is laid out as Hugging Face's are. It imports nothing but PyTorch."""

from torch import nn


class ConvLayer(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.normalization(self.convolution(x))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.shortcut = ConvLayer(inputs, outputs, 1)
        self.layer = nn.Sequential(ConvLayer(inputs, 4, 3), nn.ReLU(), ConvLayer(4, outputs, 1))

    def forward(self, x):
        y = self.layer(x)
        y += self.shortcut(x)
        return y.relu()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedder = nn.Sequential(ConvLayer(3, 8, 3), nn.ReLU())
        self.encoder, self.classifier = Residual(8, 12), nn.Linear(12, 3)

    def forward(self, pixel_values, labels=None):
        if pixel_values.shape[1] != 3:
            raise ValueError("The images must have three channels")
        logits = self.classifier(self.encoder(self.embedder(pixel_values)).mean((2, 3)))
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits, labels)}
