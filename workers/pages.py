class ListColumn:
    @classmethod
    def match(cls, *a):
        return None
