package dev.fuseboard;

import java.lang.reflect.GenericArrayType;
import java.lang.reflect.Method;
import java.lang.reflect.ParameterizedType;
import java.lang.reflect.Type;
import java.lang.reflect.TypeVariable;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** A class with its supertypes, and the type arguments that it gives them. */
final class Hierarchy {

  final Class<?> type;

  /** The class, then its superclasses, then their interfaces. */
  private final Set<Class<?>> types = new LinkedHashSet<>();

  private final Map<Type, Class<?>> arguments = new HashMap<>();

  Hierarchy(Class<?> type) {
    this.type = type;
    add(type);
  }

  private void add(Type supertype) {
    Class<?> raw = erase(supertype);
    if (supertype instanceof ParameterizedType generic) {
      for (int at = 0; at < raw.getTypeParameters().length; at++) {
        arguments.put(raw.getTypeParameters()[at], erase(generic.getActualTypeArguments()[at]));
      }
    }
    if (types.add(raw)) {
      Stream.ofNullable(raw.getGenericSuperclass()).forEach(this::add);
      Arrays.stream(raw.getGenericInterfaces()).forEach(this::add);
    }
  }

  private Class<?> erase(Type generic) {
    if (generic instanceof ParameterizedType parameterized) {
      return erase(parameterized.getRawType());
    } else if (generic instanceof GenericArrayType array) {
      return erase(array.getGenericComponentType()).arrayType();
    } else if (generic instanceof TypeVariable<?> variable) {
      return arguments.getOrDefault(variable, erase(variable.getBounds()[0]));
    }
    return generic instanceof Class<?> plain ? plain : Object.class;
  }

  /** Every declaration of this name, the nearest first. */
  Stream<Method> methods(String name) {
    return types
      .stream()
      .flatMap(it -> Arrays.stream(it.getDeclaredMethods()))
      .filter(it -> it.getName().equals(name) && !it.isBridge());
  }

  /** Whether the first parameters of one method are all those of another, as declared or as this class sees them. */
  boolean startsWithParametersOf(Method one, Method other) {
    return (
      one.getParameterCount() >= other.getParameterCount() &&
      IntStream.range(0, other.getParameterCount()).allMatch(
        at ->
          one.getParameterTypes()[at] == other.getParameterTypes()[at] ||
          erase(one.getGenericParameterTypes()[at]) == erase(other.getGenericParameterTypes()[at])
      )
    );
  }
}
