/**
 * Circuit breakers, retries and limits that a whole fleet of services shares. Start with {@link
 * dev.fuseboard.Agent}.
 *
 * <p>A null argument throws {@link NullPointerException}, unless its documentation allows one.
 */
package dev.fuseboard;
